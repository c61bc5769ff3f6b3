"""What any stored run must satisfy before figures are derived from it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from commbench.benchmarks.pairs.spec import HOSTS, RANKS
from commbench.core.collectives import BARRIER, KNOWN_COLLECTIVES, PAIRS
from commbench.core.knobs import PLAIN, power_sgd_rank
from commbench.core.plan import STEP_BENCHMARKS, STRATEGY_SETTINGS
from commbench.core.results import PIPELINE_PHASES, SILENT, CaseResult, Run
from commbench.core.units import link_bit_s

FORMAT_VERSION = 5
RUN = TypeAdapter(Run)


class UnreadableError(Exception):
    """A file is no result that this release can read. The message says why."""


def checked_version(version: object) -> int:
    if not isinstance(version, int) or version < 1:
        raise UnreadableError("not a commbench result")
    if version > FORMAT_VERSION:
        raise UnreadableError(
            f"result format {version} is newer than this release's ({FORMAT_VERSION}); "
            "upgrade commbench"
        )
    return version


def validated_run(fields: dict[str, Any], version: int) -> Run:
    try:
        run = RUN.validate_python(fields)
        if version == 1:
            run = replace(run, results=tuple(map(_from_format_1, run.results)))
        if [rank.rank for rank in run.ranks] != list(range(run.world.world_size)) or not run.ranks:
            raise ValueError("ranks are missing")
        if run.started_at.tzinfo is None:
            raise ValueError("the start time has no time zone")
        for result in run.results:
            _check_result(result, run.world.world_size)
            case = result.case
            # A log says how large its groups were, but has one time for all.
            size = case.group_size if run.is_imported and (case.group_size or 0) > 0 else None
            if case.group_size != (len(run.groups_of(case)[0]) if case.is_grouped else size):
                raise ValueError("the groups do not match the ranks")
        if run.expect_bit_s is not None and run.expect_bit_s <= 0:
            raise ValueError("the expected rate is not positive")
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableError(f"damaged ({first['loc'][-1]}: {first['msg']})") from None
    except ValueError as error:
        raise UnreadableError(f"damaged ({error})") from None
    return run


def _from_format_1(result: CaseResult) -> CaseResult:
    """Its training steps all ran with the plain settings, and sent their gradients whole."""
    if not result.case.is_step:
        return result
    sent = result.facts.bucket_bytes
    facts = replace(result.facts, wire_bytes=sum(sent) if sent else None)
    return replace(result, case=replace(result.case, **PLAIN), facts=facts)


def _check_result(result: CaseResult, ranks: int) -> None:
    case = result.case
    if case.benchmark not in (*KNOWN_COLLECTIVES, *STEP_BENCHMARKS):
        raise UnreadableError(f"unknown benchmark {case.benchmark!r}; upgrade commbench")
    if case.is_step != (case.benchmark in STEP_BENCHMARKS):
        raise ValueError("a model is missing or out of place")
    link_bit_s(case.link)
    power_sgd_rank(case.compress)
    for time_s in (result.facts.predicted_s, result.facts.reported_s):
        if time_s is not None and not 0 < time_s < math.inf:
            raise ValueError("a predicted or reported time is not positive")
    if (case.benchmark == PAIRS) != (case.between in (HOSTS, RANKS)) or (
        case.between and ranks < 2
    ):
        raise ValueError("the pairs do not match the ranks")
    counts = (getattr(case, name) for name in STRATEGY_SETTINGS)
    if any(type(count) is int and count < 1 for count in counts) or case.replicas(ranks) < 1:
        raise ValueError("the layout does not match the ranks")
    # A log may fail before it names a size.
    least = 0 if case.benchmark == BARRIER or result.status != "ok" else 1
    if case.size_bytes < least or case.nominal_chunk_bytes < (0 if case.is_step else least):
        raise ValueError("a size is not positive")
    is_reported = result.facts.reported_s and not (result.samples or case.measures_exposure)
    if not result.has_times or (is_reported and not case.is_step):
        return
    needed = {
        "time_s",
        *["compute_s"] * case.measures_exposure,
        *["comm_s"] * case.measures_overlap,
    }
    if case.is_pipelined:
        needed |= {prefix + name for name in PIPELINE_PHASES for prefix in ("", SILENT)}
    if not needed <= result.samples.keys():
        raise ValueError("samples are missing")
    rounds = result.samples["time_s"].shape[1]
    for name, samples in result.samples.items():
        if len(samples) != ranks or (name != "broadcast_s" and samples.shape[1] != rounds):
            raise ValueError(f"samples of {name} are missing")
        if name in needed and not samples.max(axis=0).all():
            raise ValueError(f"a sample of {name} is zero")
