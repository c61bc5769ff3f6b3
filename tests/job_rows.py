"""Reads a job as a user would: by its rows and its text."""

from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from driving import flat


def rows(job, scope):
    return [row for row in summary_rows([job]) if row["scope"] == scope]


def ms(row, *names):
    return [row[f"{name}_s"] and round(1e3 * row[f"{name}_s"], 2) for name in names]


def text(job):
    return flat("\n".join(run_lines(job, verbose=True)))


def savings_ms(job):
    return {row["cause"]: ms(row, "saving")[0] for row in rows(job, "cause")}


def late_ranks(job):
    return {row["rank"]: row["late_cause"] for row in rows(job, "rank") if row["late_s"]}
