"""Hosts that are busy with other work, or that differ from the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta

from commbench.core.device import GPU
from commbench.core.grouping import group_by
from commbench.core.results import Result, Run
from commbench.core.variables import comparable_variables
from commbench.diagnosis.evidence import Evidence, latest
from commbench.diagnosis.kind import Finding, Findings, Kind
from commbench.diagnosis.nccl_setup import host_setups
from commbench.diagnosis.pairs import clusters
from commbench.host.topology import differences, differing
from commbench.text.wording import few, rank_list

BUSY_HOST = Kind(
    "busy-host",
    "Busy hosts",
    60,
    "Stop them, or give the ranks cores of their own, and measure again.",
)
MISMATCH = Kind(
    "mismatch",
    "Hosts that differ",
    80,
    "Give all hosts the same software, devices and settings, and measure again.",
)
_VERSIONS = ("commbench", "torch", "nccl", GPU, "driver", "mpi", "jax")
# commbench's own process and a system's daemons take a few percent.
BUSY_SHARE = 0.1
# A host that has run since may have been upgraded.
STALE_AFTER = timedelta(hours=12)


@BUSY_HOST.in_cluster
def _busy_hosts(evidence: Evidence) -> Findings:
    return (one for run in latest(evidence.runs) for one in busy_hosts(run))


def busy_hosts(run: Run) -> Findings:
    shares: dict[int, float] = {}
    for result in run.results:
        for rank, share in enumerate(result.facts.busy_shares or ()):
            if share >= BUSY_SHARE:
                shares[rank] = max(share, shares.get(rank, 0))
    if shares:
        hosts = [run.ranks[rank].host for rank in sorted(shares)]
        message = (
            f"Other processes on {few(hosts)} took up to {max(shares.values()):.0%} of the CPU "
            f"time from {rank_list(shares)} in {run.name}, so its times may be far too long."
        )
        yield BUSY_HOST.finding(message, run, hosts=hosts, ranks=sorted(shares))


def _rank_settings(run: Result) -> list[dict[str, str]]:
    """The settings that should be equal on all ranks. A log has versions only for rank 0."""
    return [
        {"device": rank.device_model}
        if run.is_imported
        else {name: rank.versions[name] for name in _VERSIONS if name in rank.versions}
        | comparable_variables(rank.environment)
        | ({} if run.world.on_cpu else {"device": rank.device_model})
        for rank in run.ranks
    ]


def mismatches(run: Result) -> list[str]:
    return differences(_rank_settings(run)) if all(rank.host for rank in run.ranks) else []


@MISMATCH.in_cluster
def _differing_ranks(evidence: Evidence) -> Findings:
    for run in filter(mismatches, [*evidence.runs, *evidence.jobs]):
        for name, by_value in differing(_rank_settings(run)).items():
            hosts = {value: [run.ranks[n].host for n in ranks] for value, ranks in by_value.items()}
            yield _mismatch(name, hosts, f"in {run.name}", run)


@MISMATCH.in_cluster
def _differing_libraries(evidence: Evidence) -> Findings:
    """A host that shows several versions ran several jobs."""
    for run in (one for one in [*evidence.runs, *evidence.snapshots] if one.is_imported):
        told = [(one.host, list(one.facts("version"))) for one in host_setups(run)]
        by_version = group_by(
            ((host, own[0]) for host, own in told if len(own) == 1), lambda two: two[1]
        )
        if len(by_version) > 1:
            hosts = {version: [host for host, _ in own] for version, own in by_version.items()}
            yield _mismatch("nccl", hosts, f"in {run.name}", run)


@MISMATCH.in_cluster
def _differing_logs(evidence: Evidence) -> Findings:
    """Compares logs, each of which gives the library version on its first host."""
    for cluster in clusters([pair for pair in evidence.pairs if pair.run.is_imported]):
        runs = sorted({pair.run for pair in cluster}, key=lambda run: run.order)
        for library in ("nccl", "rccl"):
            told = (run for run in runs if library in run.ranks[0].versions)
            newest = {run.ranks[0].host: run for run in told if run.ranks[0].host}
            by_version = defaultdict(list)
            last_seen = {host: run.started_at for run in runs for host in run.hosts}
            for host, run in newest.items():
                if run.undated or last_seen[host] - run.started_at < STALE_AFTER:
                    by_version[run.ranks[0].versions[library]].append(host)
            if len(by_version) > 1:
                which = "" if any(run.undated for run in runs) else "latest "
                yield _mismatch(library, by_version, f"by their {which}logs", *newest.values())


def _mismatch(
    name: str, hosts_by_value: Mapping[str, Sequence[str]], where: str, *results: Result
) -> Finding:
    """Names the hosts that differ from the majority, or all hosts if there is no majority."""
    ranked = sorted(hosts_by_value.items(), key=lambda item: -len(set(item[1])))
    has_majority = len(set(ranked[0][1])) > len(set(ranked[1][1]))
    odd = dict.fromkeys(host for _, hosts in ranked[has_majority:] for host in hosts)
    parts = (f"{value} on {few(hosts, 6)}" for value, hosts in ranked)
    message = f"Hosts differ in {name} {where}: {'; '.join(parts)}."
    return MISMATCH.finding(message, *results, hosts=odd)
