"""What there is to say about one result. The terminal, Markdown and the report all show this."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.results import Result, Run
from commbench.diagnosis.cause_rows import cause_rows, cause_verdicts
from commbench.diagnosis.findings import diagnose
from commbench.diagnosis.kinds.late_rank import late_ranks
from commbench.jobs.cap_rows import cap_rows
from commbench.jobs.collective_rows import collective_rows
from commbench.jobs.conclusions import (
    bucket_sentences,
    communication_sentences,
    length_sentences,
    step_sentences,
)
from commbench.jobs.hangs.record import SNAPSHOT, Snapshot
from commbench.jobs.hangs.rows import state_rows
from commbench.jobs.kernel_rows import kernel_rows
from commbench.jobs.rank_rows import rank_rows
from commbench.jobs.record import PROFILE, Job
from commbench.jobs.role_rows import role_rows
from commbench.render.benchmark_row import shown_sweeps, verdicts
from commbench.render.table_row import TableRow
from commbench.render.verdict import Verdict
from commbench.reports.footnotes import job_notes, run_notes
from commbench.reports.pair_tables import pair_lines, pair_verdicts
from commbench.reports.run_header import job_header, run_header, run_problems, snapshot_header


@dataclass(frozen=True)
class RunView:
    run: Run

    @property
    def leads_with_answer(self) -> bool:
        """A benchmark prints its tables while it runs, so its answer can only come last."""
        return any(one.case.is_in_job for one in self.run.results)

    @property
    def name(self) -> str | None:
        return self.run.results[0].case.name if self.run.results else None

    def header(self) -> list[str]:
        return run_header(self.run)

    def problems(self) -> list[str]:
        return [*run_problems(self.run), *(one.text for one in late_ranks(self.run))]

    def answers(self) -> list[Verdict]:
        return verdicts(self.run) + pair_verdicts(self.run)

    def rows(self) -> list[TableRow]:
        return [row for sweep in shown_sweeps(self.run) for row in sweep]

    def sweeps(self) -> Sequence[Sequence[TableRow]]:
        """A log has in-place and out-of-place results side by side; here each gets a table."""
        sweeps = shown_sweeps(self.run)
        if not self.run.is_imported:
            return sweeps
        kinds = [(row.case.benchmark, row.case.unsized()) for row, *_ in sweeps]
        firsts = {key: index for index, two in reversed(list(enumerate(kinds))) for key in two}
        order = sorted(range(len(sweeps)), key=lambda n: [firsts[key] for key in kinds[n]])
        return [sweeps[index] for index in order]

    def last_table(self) -> list[str]:
        """The lines that can be printed only once all sweeps have finished."""
        return pair_lines(self.run)

    def notes(self, verbose: bool) -> list[str]:
        return run_notes(self.run, verbose)


@dataclass(frozen=True)
class JobView:
    run: Job
    leads_with_answer, name = True, PROFILE

    def header(self) -> list[str]:
        return job_header(self.run)

    def problems(self) -> list[str]:
        return []

    def answers(self) -> list[Verdict]:
        first = " ".join([*length_sentences(self.run), *communication_sentences(self.run)])
        rest = " ".join(step_sentences(self.run)), " ".join(bucket_sentences(self.run))
        return [Verdict(first), *cause_verdicts(self.run), *map(Verdict, filter(None, rest))]

    def rows(self) -> list[TableRow]:
        kinds = rank_rows, collective_rows, cap_rows, role_rows, kernel_rows, cause_rows
        return [row for rows_of in kinds for row in rows_of(self.run)]

    def sweeps(self) -> Sequence[Sequence[TableRow]]:
        return [rows(self.run) for rows in (role_rows, rank_rows, collective_rows, kernel_rows)]

    def last_table(self) -> list[str]:
        return []

    def notes(self, verbose: bool) -> list[str]:
        return job_notes(self.run, verbose)


@dataclass(frozen=True)
class SnapshotView:
    run: Snapshot
    leads_with_answer, name = True, SNAPSHOT

    def header(self) -> list[str]:
        return snapshot_header(self.run)

    def problems(self) -> list[str]:
        return []

    def answers(self) -> list[Verdict]:
        found = [Verdict(one.text) for one in diagnose([self.run]).findings]
        if found or not self.run.states:
            return found or [
                Verdict("The log shows no timeout, and no error of NCCL or of a rank.")
            ]
        return [Verdict("No rank has a call pending, so nothing here shows a hang.")]

    def rows(self) -> list[TableRow]:
        return [*state_rows(self.run)]

    def sweeps(self) -> Sequence[Sequence[TableRow]]:
        return [self.rows()]

    def last_table(self) -> list[str]:
        left = sum(not row.is_listed for row in self.rows())
        return [f"And {left:,} more, which --format json lists."] if left else []

    def notes(self, verbose: bool) -> list[str]:
        return []


View = RunView | JobView | SnapshotView


def view_of(result: Result) -> View:
    if isinstance(result, Job):
        return JobView(result)
    if isinstance(result, Snapshot):
        return SnapshotView(result)
    assert isinstance(result, Run)
    return RunView(result)
