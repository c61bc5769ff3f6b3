"""This folder is on the job's PYTHONPATH."""
