"""The findings of a diagnosis, and those that a single run can produce."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.summary import summarize_run
from commbench.core.device import GPU
from commbench.core.errors import Failure
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.core.variables import comparable_variables
from commbench.host.topology import differences, differing
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.wording import counted, few, rank_list

_VERSIONS = ("commbench", "torch", "nccl", GPU, "mpi", "jax")
# commbench's own process and a system's daemons take a few percent.
BUSY_SHARE = 0.1
RANKS_ALONE = "ranks-alone"
_JOIN_REMEDY = (
    "Build nccl-tests with MPI=1, and start it with the launcher of that MPI. Under Slurm, try "
    "srun --mpi=pmix."
)


@dataclass(frozen=True)
class Finding:
    """The keys of `diagnose --format json`."""

    kind: str
    hosts: tuple[str, ...]
    message: str
    # What to try.
    remedy: str
    # False for advice.
    fault: bool = True
    run_ids: tuple[str, ...] = ()
    # Empty if no rank stands out.
    ranks: tuple[int, ...] = ()


def run_name(run: Run) -> str:
    return run.log or f"run {run.run_id}"


def rank_settings(run: Run) -> list[dict[str, str]]:
    """The settings that should be equal on all ranks. A log has versions only for rank 0."""
    return [
        {"device": rank.device_model}
        if run.is_imported
        else {name: rank.versions[name] for name in _VERSIONS if name in rank.versions}
        | comparable_variables(rank.environment)
        | ({} if run.world.on_cpu else {"device": rank.device_model})
        for rank in run.ranks
    ]


def mismatches(run: Run) -> list[str]:
    return differences(rank_settings(run)) if all(rank.host for rank in run.ranks) else []


def mismatch_findings(run: Run) -> Iterator[Finding]:
    for name, by_value in differing(rank_settings(run)).items() if mismatches(run) else ():
        hosts = {value: [run.ranks[n].host for n in ranks] for value, ranks in by_value.items()}
        yield mismatch(name, hosts, f"in {run_name(run)}", (run.run_id,))


def mismatch(
    name: str, hosts_by_value: dict[str, list[str]], where: str, run_ids: tuple[str, ...]
) -> Finding:
    """Names the hosts that differ from the majority, or all hosts if there is no majority."""
    ranked = sorted(hosts_by_value.items(), key=lambda item: -len(set(item[1])))
    has_majority = len(set(ranked[0][1])) > len(set(ranked[1][1]))
    odd = dict.fromkeys(host for _, hosts in ranked[has_majority:] for host in hosts)
    parts = (f"{value} on {few(hosts, 6)}" for value, hosts in ranked)
    message = f"Hosts differ in {name} {where}: {'; '.join(parts)}."
    remedy = "Give all hosts the same software, devices and settings, and measure again."
    return Finding("mismatch", tuple(odd), message, remedy, run_ids=run_ids)


def late_ranks(run: Run) -> Iterator[Finding]:
    rows = summarize_run(run)
    late = group_by(
        (row for row in rows if row.is_benchmark and row.late_s), lambda row: row.late_rank
    )
    for rank in sorted(late):
        late_s = [row.late_s for row in late[rank]]
        own = sum(1 for row in rows if row.time_s and rank in (row.group_ranks or [rank]))
        host = run.ranks[rank].host
        yield Finding(
            "late-rank",
            (host,),
            f"Rank {rank} on {host} is consistently late in {len(late_s)} of "
            f"{counted(own, 'case')}, by about {format_seconds(statistics.median(late_s))}. Those "
            "times include the wait for it.",
            "Look for other work on its cores.",
            # A single case out of many may be a transient disturbance.
            fault=len(late_s) > 1 or own < 4,
            run_ids=(run.run_id,),
            ranks=(rank,),
        )


def benchmarks_own_findings(run: Run) -> Iterator[Finding]:
    for rows in group_by(summarize_run(run), type).values():
        yield from rows[0].findings(rows)


def busy_hosts(run: Run) -> Iterator[Finding]:
    shares: dict[int, float] = {}
    for result in run.results:
        for rank, share in enumerate(result.facts.busy_shares or ()):
            if share >= BUSY_SHARE:
                shares[rank] = max(share, shares.get(rank, 0))
    if shares:
        hosts = tuple(dict.fromkeys(run.ranks[rank].host for rank in sorted(shares)))
        yield Finding(
            "busy-host",
            hosts,
            f"Other processes on {few(hosts)} took up to {max(shares.values()):.0%} of the CPU "
            f"time from {rank_list(shares)} in {run_name(run)}, so its times may be far too long.",
            "Stop them, or give the ranks cores of their own, and measure again.",
            run_ids=(run.run_id,),
            ranks=tuple(sorted(shares)),
        )


def wrong_results(run: Run) -> Iterator[Finding]:
    wrong = (row for row in summarize_run(run) if row.status == "wrong")
    for benchmark, rows in group_by(wrong, lambda row: row.case.benchmark).items():
        first = rows[0]
        at = f" at {format_bytes(first.case.size_bytes)}" if first.case.requested_bytes else ""
        yield Finding(
            "wrong-result",
            _hosts(run, first.result.failure),
            f"{benchmark} gave a wrong result in {counted(len(rows), 'case')} of {run_name(run)}, "
            f"first{at}: {first.reason}.",
            "Do not train there until the cause is found. Repeat the test on halves of the hosts, "
            "and check the devices' memory errors and the library's version.",
            run_ids=(run.run_id,),
            ranks=first.result.failure.ranks if first.result.failure else (),
        )


def ran_alone(run: Run) -> bool:
    return run.outcome_failure is not None and run.outcome_failure.kind == RANKS_ALONE


def failed_run(run: Run) -> Finding:
    reason, failure = (
        (run.outcome_reason or "no cause is recorded").rstrip("."),
        run.outcome_failure,
    )
    kind = failure.kind if failure else "other"
    remedy = "If a host or a link may be the cause, run commbench pairs on the same hosts."
    if kind == "out-of-memory":
        remedy = "Use smaller sizes, a smaller batch, or fewer ranks per host."
    elif kind in ("exception", "other") and any(one.case.user_code for one in run.results):
        remedy = "The error is probably in the model. Run the command again to see its traceback."
    return Finding(
        RANKS_ALONE if ran_alone(run) else "failed-run",
        _hosts(run, failure),
        f"A test in {run_name(run)} failed: {reason}.",
        _JOIN_REMEDY if ran_alone(run) else remedy,
        run_ids=(run.run_id,),
        ranks=failure.ranks if failure else (),
    )


def single_ranks(runs: Sequence[Run]) -> Iterator[Finding]:
    """Several hosts in one log were meant to be one job."""
    single = (run for run in runs if run.world.world_size == 1 and run.outcome == "complete")
    for name, own in group_by(single, run_name).items():
        hosts = tuple(dict.fromkeys(host for run in own for host in run.hosts))
        text = f"{len(hosts)} hosts each ran a single rank" if hosts[1:] else "there is one rank"
        remedy = _JOIN_REMEDY if own[0].is_imported else "Start 2 ranks or more."
        message, run_ids = f"In {name}, {text}, so nothing was sent.", (run.run_id for run in own)
        yield Finding(RANKS_ALONE, hosts, message, remedy, len(hosts) > 1, tuple(run_ids))


def _hosts(run: Run, failure: Failure | None) -> tuple[str, ...]:
    """Those at fault; if none stands out, all of the run's."""
    return (failure and failure.hosts) or tuple(run.hosts)
