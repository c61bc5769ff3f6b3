"""What every row of `--format json` has, whether it is of a benchmark or of a user's job."""

from collections.abc import Mapping
from typing import Any

from commbench.core.metric import Metric, metrics_of, recorded
from commbench.core.platforms import platforms
from commbench.core.results import Result
from commbench.text.numbers import format_seconds


def seconds(title: str, width: int = 7, timed: bool = True) -> Metric:
    return Metric(title, width, format_seconds, timed)


def case_key() -> Metric:
    """A metric that says what a row is of, as a setting does."""
    return Metric(timed=False, names_case=True)


class Row:
    run: Result
    has_times = True

    @property
    def settings(self) -> Mapping[str, Any]:
        """The values of the keys that are settings, and not metrics."""
        raise NotImplementedError

    def values(self) -> dict[str, Any]:
        return {**self.settings, **{key: getattr(self, key) for key in metrics_of(type(self))}}

    #: The run, its label, and its start in UTC.
    run_id = recorded("run.run_id")
    label = recorded("run.label")
    started_at = Metric(timed=False)(lambda row: row.run.started_at.isoformat(timespec="seconds"))
    #: `measured`, `imported`, or `predicted` for a bucket cap that was not timed.
    source = recorded("run.source")
    #: The file that an imported row is from.
    log = recorded("run.log")
    #: The number of hosts.
    hosts = case_key()(lambda row: len(row.run.hosts) or None)
    #: The platform that `--expect` named.
    expect_platform = recorded("run.expect_platform")

    def expected_rate(self, benchmark: str, ranks: int) -> int | None:
        """A platform's figure holds only for its own collective and layout."""
        platform = platforms().get(self.run.expect_platform or "")
        if platform and platform.has_layout(len(self.run.hosts), ranks):
            return int(8e9 * platform.busbw_gb_s) if benchmark == platform.collective else None
        return self.run.expect_bit_s
