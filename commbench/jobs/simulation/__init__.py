"""Replays a job's steps, to predict what they would take after a change."""
