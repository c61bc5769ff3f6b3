"""Runs that failed, gave a wrong result, or sent nothing."""

from commbench.analysis.summary import summarize_run
from commbench.core.errors import Failure
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.diagnosis.evidence import DISAGREEING, Evidence, latest, repeats
from commbench.diagnosis.kind import Finding, Findings, Kind
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted

RANKS_ALONE = Kind(
    "ranks-alone",
    "Ranks that ran alone",
    40,
    "Build nccl-tests with MPI=1, and start it with the launcher of that MPI. Under Slurm, try "
    "srun --mpi=pmix.",
)
WRONG_RESULT = Kind(
    "wrong-result",
    "Wrong results",
    41,
    "Do not train there until the cause is found. Repeat the test on halves of the hosts, and "
    "check the devices' memory errors and the library's version.",
)
FAILED_RUN = Kind(
    "failed-run",
    "Failed runs",
    51,
    "If a host or a link may be the cause, run commbench pairs on the same hosts.",
    only_reports_failure=True,
)


@RANKS_ALONE.in_cluster
def _single_ranks(evidence: Evidence) -> Findings:
    """Several hosts in one log were meant to be one job."""
    complete = *(run for run in evidence.runs if run.outcome == "complete"), *evidence.jobs
    single = (one for one in complete if one.world.world_size == 1)
    for name, own in group_by(single, lambda one: one.name).items():
        hosts = dict.fromkeys(host for one in own for host in one.hosts)
        text = (
            f"{len(hosts)} hosts each ran a single rank" if len(hosts) > 1 else "there is one rank"
        )
        remedy = (
            None if isinstance(own[0], Run) and own[0].is_imported else "Start 2 ranks or more."
        )
        message = f"In {name}, {text}, so nothing was sent."
        yield RANKS_ALONE.finding(message, *own, hosts=hosts, remedy=remedy, fault=len(hosts) > 1)


@WRONG_RESULT.in_runs
def _wrong_results(run: Run) -> Findings:
    wrong = (row for row in summarize_run(run) if row.status == "wrong")
    for benchmark, rows in group_by(wrong, lambda row: row.case.benchmark).items():
        first = rows[0]
        at = f" at {format_bytes(first.case.size_bytes)}" if first.case.requested_bytes else ""
        message = (
            f"{benchmark} gave a wrong result in {counted(len(rows), 'case')} of {run.name}, "
            f"first{at}: {first.reason}."
        )
        yield _of_failure(WRONG_RESULT, message, run, first.result.failure)


@FAILED_RUN.in_cluster
def _failed_runs(evidence: Evidence) -> Findings:
    """Those that are not reported as a failed pair."""
    told = {pair.hosts for pair in evidence.failed.values()}
    for own in repeats(latest(evidence.runs)):
        passed = next((run for run in own if run.outcome == "complete"), None)
        for run in own:
            if run.outcome == "failed" and not told & {tuple(run.hosts), tuple(run.hosts[::-1])}:
                reason = (run.outcome_reason or "no cause is recorded").rstrip(".")
                message = f"A test in {run.name} failed: {reason}."
                message += f" It passed in {passed.name}. {DISAGREEING}" if passed else ""
                kind = RANKS_ALONE if run.ran_alone else FAILED_RUN
                yield _of_failure(kind, message, run, run.outcome_failure, _remedy(run))


def _remedy(run: Run) -> str | None:
    kind = (run.outcome_failure or Failure()).kind
    if kind == "out-of-memory":
        return "Use smaller sizes, a smaller batch, or fewer ranks per host."
    if kind in ("exception", "other") and any(one.case.user_code for one in run.results):
        return "The error is probably in the model. Run the command again to see its traceback."
    return None


def _of_failure(
    kind: Kind, message: str, run: Run, failure: Failure | None, remedy: str | None = None
) -> Finding:
    """If no host stands out, it is about all of the run's."""
    failure = failure or Failure()
    return kind.finding(
        message, run, hosts=failure.hosts or None, ranks=failure.ranks, remedy=remedy
    )
