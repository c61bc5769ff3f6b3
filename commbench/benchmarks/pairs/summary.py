"""The rows of a `pairs` run. `reports` puts them together into a table of pairs."""

from collections.abc import Sequence
from typing import Self

from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict


class PairSummary(CollectiveSummary):
    host_bound_warning = (
        "A latency is left out where it mostly measures the host, which takes that long to "
        "enqueue the calls from Python. --format json has those times, with host_bound."
    )

    def tables(self) -> Sequence[Columns]:
        """A pair's row needs the results of several rounds, so all rows come at the end."""
        return []

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        return []


SUMMARY = PairSummary
