"""Which settings a user's FSDP2 job should have."""

from collections.abc import Sequence
from typing import Self

from commbench.analysis.summary import typical_row
from commbench.jobs.tune.fsdp.spec import JobFsdpCase
from commbench.jobs.tune.summary import JobCapSummary, setting_name
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.table import Column
from commbench.tuning.verdict import advice

_CODE = {
    "reshard_after_forward=False": "fully_shard(layer, reshard_after_forward=False)",
    "forward prefetch": "layer.set_modules_to_forward_prefetch([next_layer])",
}


class JobFsdpSummary(JobCapSummary):
    case: JobFsdpCase

    def naming_columns(self, width: int = 22) -> Columns:
        return [Column("setting", width, _short_name, left=True)]

    def tables(self) -> Sequence[Columns]:
        ((_, _, *measured),) = super().tables()
        return [
            (
                Column("memory", 10, lambda row: row.case.extra_memory_bytes or None, _more),
                *measured,
            )
        ]

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        own = typical_row(sweeps[0])
        assert own.choice
        text = f"A step takes {format_seconds(own.time_s)} with the script's settings. "
        text += " ".join(advice(own.choice, setting_name))
        if not own.choice.beats_baseline:
            return [Verdict(text)]
        best = own.choice.best.case
        assert isinstance(best, JobFsdpCase)
        text += f" It needs {format_bytes(best.extra_memory_bytes or 0)} more memory per rank, and "
        text += "leaves the parameters identical."
        return [Verdict(text, "; ".join(_CODE.get(name, name) for name in best.changes or ()))]


def _short_name(row: JobFsdpSummary) -> str:
    short = row.case.variant.replace("reshard_after_forward=False", "no reshard")
    return short.replace(" and forward ", " + ") if row.case.changes else "unchanged"


def _more(size_bytes: int) -> str:
    return f"+{format_bytes(size_bytes)}"


SUMMARY = JobFsdpSummary
