"""Pairs of hosts or ranks that failed, are slow, or have tests that disagree."""

from commbench.benchmarks.pairs.spec import RANKS
from commbench.core.errors import LARGE_LOST, NO_CONNECTION
from commbench.diagnosis.evidence import DISAGREEING, Evidence
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import setup_remedies
from commbench.diagnosis.pairs import Pair, rates_differ
from commbench.diagnosis.two_hosts import ASK_FOR_RING, caveat, may_be_inflated
from commbench.text.numbers import significant

FAILED_PAIR = Kind(
    "failed-pair",
    "Failed pairs",
    50,
    "Test each again, with NCCL_DEBUG=INFO where NCCL is used, and read both hosts' kernel logs "
    "for link and device errors. A log is also truncated when its job runs out of time.",
    only_reports_failure=True,
)
SLOW_PAIR = Kind(
    "slow-pair",
    "Slow pairs",
    52,
    "Test each again while nothing else runs. If it stays slow, check the cables, port rates and "
    "error counters on its path, and which network card each end used.",
)
CHANGED_PAIR = Kind(
    "changed-pair",
    "Pairs whose tests disagree",
    81,
    "If nothing was repaired between them, the link is intermittent.",
    fault=False,
)
UNPROVEN_PAIR = Kind(
    "unproven-pair",
    "Pairs whose test does not prove the expected rate",
    82,
    ASK_FOR_RING,
    fault=False,
)
_LINK_REMEDIES = {
    NO_CONNECTION: "Check the routes in both directions (ip route get ADDRESS), and the firewalls "
    "of both hosts and between them. The ranks listen on random TCP ports.",
    LARGE_LOST: "Check that both hosts (ip link) and every switch port between them have the same "
    "MTU. ping -M do -s SIZE finds the largest packet that passes.",
}
_OTHER_INTERFACE = "If NCCL uses another interface, set GLOO_SOCKET_IFNAME to it and test again."


@FAILED_PAIR.in_cluster
def _failed_pairs(evidence: Evidence) -> Findings:
    for pair in (one for one in evidence.failed.values() if not one.broken):
        test, reason = pair.rows[0].case.benchmark, str(pair.failure).rstrip(".")
        message = f"{pair.name} failed in {test}: {reason} ({pair.run.name})."
        yield FAILED_PAIR.finding(message, pair.run, hosts=pair.hosts)


@FAILED_PAIR.in_cluster
def _broken_pairs(evidence: Evidence) -> Findings:
    for pair in {one.ends: one for one in evidence.pairs if one.broken}.values():
        if not ((result := pair.broken) and (failure := result.failure)):
            continue
        ranks = f", {pair.name}" if pair.between == RANKS else ""
        is_fault = result.status == "failed"
        yield FAILED_PAIR.finding(
            f"In {pair.run.name}{ranks}: {result.reason}.",
            pair.run,
            hosts=pair.hosts,
            ranks=failure.ranks,
            remedy=_LINK_REMEDIES[failure.kind] + ("" if is_fault else f" {_OTHER_INTERFACE}"),
            fault=is_fault,
        )


@SLOW_PAIR.in_cluster
def _slow_pairs(evidence: Evidence) -> Findings:
    for ends in sorted(evidence.slow, key=lambda ends: [end.order for end in ends]):
        pair, shortfall = evidence.slow[ends]
        whose = "expected" if shortfall.is_expected else "that other pairs reach"
        test = "" if pair.between else f" in {pair.rows[0].case.benchmark}"
        message = (
            f"{pair.name} reach {significant(pair.busbw_gb_s or 0)} GB/s{test}: "
            f"{shortfall.share:.0%} of the {significant(shortfall.usual_gb_s)} GB/s {whose}."
        )
        remedy = setup_remedies(evidence).get(pair.run)
        if shortfall.is_expected and may_be_inflated(row := pair.largest[-1]):
            message += f" {caveat(row, shortfall.usual_gb_s)}"
            remedy = remedy or f"{ASK_FOR_RING} {SLOW_PAIR.remedy}"
        yield SLOW_PAIR.finding(message, pair.run, hosts=pair.hosts, remedy=remedy)


@UNPROVEN_PAIR.in_cluster
def _unproven_pairs(evidence: Evidence) -> Findings:
    for pair, share in (item for one in evidence.sets for item in one.shares.items()):
        if share.is_slow or not (share.is_expected and may_be_inflated(row := pair.largest[-1])):
            continue
        if row.algbw_gb_s < evidence.tolerance.slow_share * share.usual_gb_s:
            text = f"{pair.name} reach {share.share:.0%} of the expected rate."
            yield UNPROVEN_PAIR.finding(f"{text} {caveat(row, share.usual_gb_s)}", pair.run)


@CHANGED_PAIR.in_cluster
def _changed_pairs(evidence: Evidence) -> Findings:
    """A test that disagrees with the one that counts."""
    for pair in evidence.pairs:
        if not (old := next((one for one in reversed(pair.earlier) if _differ(one, pair)), None)):
            continue
        message, remedy = f"{pair.name} {_state(old)}, and {_state(pair)}", CHANGED_PAIR.remedy
        if pair.run.is_known_after(old.run):
            message += ", which is the later result."
        else:
            message += f". {DISAGREEING} The worse counts."
            remedy += (
                " Otherwise, delete the outdated result. Run date before each test to date its log."
            )
        yield CHANGED_PAIR.finding(message, old.run, pair.run, hosts=pair.hosts, remedy=remedy)


def _differ(old: Pair, new: Pair) -> bool:
    ended_alike = (bool(old.failure), old.is_wrong) == (bool(new.failure), new.is_wrong)
    return not ended_alike or rates_differ(old, new)


def _state(pair: Pair) -> str:
    if pair.failure or pair.is_wrong:
        text = "failed" if pair.failure else "gave a wrong result"
    else:
        text = f"reached {significant(pair.busbw_gb_s)} GB/s" if pair.busbw_gb_s else "passed"
    return f"{text} in {pair.run.name}"
