"""Each case runs as the benchmark of its collective does."""

from commbench.benchmarks.collectives.workload import run

__all__ = ["run"]
