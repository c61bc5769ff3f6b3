"""Latency and bandwidth between every two hosts or ranks."""
