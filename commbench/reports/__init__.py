"""Whole results for people: in the terminal, as Markdown, as figures and as an HTML report."""
