"""Predicts a training step's time from a cluster's description and measured collectives."""
