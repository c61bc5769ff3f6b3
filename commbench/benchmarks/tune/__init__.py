"""Finds DDP's best bucket size by simulation, and confirms it by measurement."""
