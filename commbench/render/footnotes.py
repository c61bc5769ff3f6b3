"""What a reader needs to know to trust, or to doubt, a row."""

from __future__ import annotations

from collections.abc import Iterator

from commbench.analysis.overlap import WIDE_OVERLAP_INTERVAL
from commbench.analysis.summary import Summary
from commbench.core.knobs import awaits_each_bucket
from commbench.core.plan import FSDP_STEP, MIN_ROUNDS, TUNE, Case
from commbench.core.results import IMPORTED
from commbench.core.units import MIB, format_rate

# How far from an emulated rate a transfer may land before the table says so.
RATE_EXCESS, RATE_SHORTFALL = 1.05, 0.9
NOTABLE_STEAL = 0.03
NOTABLE_MISPREDICTION = 0.15


def row_footnotes(case: Case, row: Summary) -> Iterator[str]:
    if case.emulated:
        yield "* marks an emulated link: real TCP traffic, each connection paced to that rate."
    if row.predicted_s is not None:
        yield (
            "predicted comes from a simulation, at the compute speed that the measured steps' "
            "forward passes showed."
        )
    if row.time_s is None:
        return
    if case.benchmark == TUNE and row.predicted_s is None:
        yield "A prediction is absent where this torch made other buckets than the simulation."
    if row.predicted_s and abs(row.predicted_s / row.time_s - 1) > NOTABLE_MISPREDICTION:
        yield (
            f"Some predictions are over {NOTABLE_MISPREDICTION:.0%} from the measured time, so a "
            "better cap may have been missed; ddp-step times any caps."
        )
    if row.overlap is not None and case.compressed:
        yield "comm is the compressed transfers alone; the work of compressing counts as exposed."
    if case.bucket_view or case.find_unused:
        yield "With bucket views or a search for unused parameters, gradients are zeroed in place."
    if case.static_graph and (case.accumulate or 1) > 1:
        yield "With static_graph, DDP fails if its first pass is under no_sync: sync that one."
    if awaits_each_bucket(case.compress, row.backend):
        yield (
            "On Gloo, PowerSGD's hook deadlocks unless it waits for each bucket, so here it does, "
            "and no transfer runs beside compute."
        )
    if (row.steal_share or 0) > NOTABLE_STEAL:
        yield (
            f"The host took over {NOTABLE_STEAL:.0%} of this virtual machine's processor time "
            "during some cases (steal_share in JSON), which slows them. Rerun to confirm."
        )
    if row.launches > 1:
        yield "A time is the median of the launches' medians; its interval is from their spread."
    if row.source == IMPORTED:
        yield f"An imported time is the log's own ({row.statistic}), with no samples or interval."
        if not row.checked:
            yield "Some of these results were not checked by the tool that printed them."
    elif row.time_lo_s is None:
        yield f"An interval needs {MIN_ROUNDS} samples or more; raise --iters."
    if row.overlap is not None:
        yield "exposed is time with communication less compute alone; overlap is 1 - exposed/comm."
    yield from _step_footnotes(case, row)
    if row.timeline_overlap is not None:
        yield (
            "timeline is the share of transfer time with compute also running, as profilers "
            "show it. Only overlap says what time was saved."
        )
    if _overshoots_compute(case, row):
        yield "Some compute ran far longer than --compute asks: it includes writing the chunks."
    if row.overlap_uncertain:
        yield (
            f"? marks an overlap too uncertain to rely on: its interval is absent, or wider than "
            f"{100 * WIDE_OVERLAP_INTERVAL:.0f} points. More --iters narrow it."
        )
    if row.overlap is not None and row.overlap < 0:
        yield (
            "Overlap below zero means that both together took longer than one after the other, "
            "as when transfers and compute need the same cores."
        )
    if row.overlap is not None and row.overlap > 1:
        yield "Overlap above 100% is noise: the compute alone was slower than both together."
    if row.ties_best and case.benchmark != TUNE:
        yield "A tie is a choice that these samples cannot tell from the best."
    yield from _rate_footnotes(case, row)
    if row.expect_bit_s and row.expect_share is not None:
        of_what = "busbw" if row.busbw_gb_s else "the bus bandwidth of comm"
        yield f"expected is {of_what} as a share of {format_rate(row.expect_bit_s)}."
    if row.expect_share is not None and case.groups:
        yield "Groups run at once, so those that cross the same link each get a part of its rate."
    if (row.expect_share or 0) > RATE_EXCESS:
        yield (
            "Bus bandwidth can pass a link's rate where ranks share a host, where a host has "
            "several links, or where switches do the reducing."
        )


def _step_footnotes(case: Case, row: Summary) -> Iterator[str]:
    if row.peak_memory_bytes is not None:
        yield (
            "peak memory is the live tensors that a step uses, and sent is its bytes under an "
            "algorithm that wastes none. Each is that of the rank with most."
        )
    if row.backend == "gloo" and "reduce-scatter" in (row.sent_by_collective or {}):
        yield "Gloo's reduce-scatter is an all-reduce, so it really sends twice that."
    if case.benchmark == FSDP_STEP and row.device == "cpu":
        yield "On CPUs, FSDP waits for each transfer; only on GPUs can it hide them."
    if row.bubble is not None:
        yield (
            "bubble is idle over busy time; theory is (p-1)/(v m), for equal stages and instant "
            "transfers. compute includes the bubble, and exposed is what sending adds to it."
        )
    if reason := (row.absent or {}).get("overlap"):
        yield f"There is no overlap figure: {reason}."
    if case.servers and case.emulated and row.world_size > 2:
        yield (
            "Each connection is paced on its own, so a server gets more than a real host's link "
            "would give it."
        )


def _overshoots_compute(case: Case, row: Summary) -> bool:
    if case.compute is None or row.compute_s is None:
        return False
    # A count of operations asks for no particular time, so any speed will do.
    return row.compute_s > 2 * case.work_s(row.comm_s or 0, flop_s=1.0)


def _rate_footnotes(case: Case, row: Summary) -> Iterator[str]:
    transfer_s = row.comm_s if case.is_step else row.comm_s or row.time_s
    if not case.emulated or transfer_s is None or case.is_strategy:
        return
    sent_bytes = row.wire_bytes or case.size_bytes
    share = case.wire_s(row.world_size) * sent_bytes / case.size_bytes / transfer_s
    if share > RATE_EXCESS:
        yield (
            f"Some transfers ran faster than {case.link}: the smallest messages pass unpaced, "
            "and each connection has a limit of its own."
        )
    elif (
        share < RATE_SHORTFALL and case.nominal_chunk_bytes >= case.size_bytes and sent_bytes >= MIB
    ):
        yield (
            f"Some transfers stayed well under {case.link}: the cores or the library's "
            "algorithm set their speed, and not the link alone."
        )
