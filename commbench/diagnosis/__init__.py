"""Finds faults in a cluster from its results, and writes the HTML report."""
