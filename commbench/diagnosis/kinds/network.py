"""What a faster network would save a job. It is always listed, since that is what people ask."""

from commbench.core.collectives import COLLECTIVES
from commbench.core.units import link_bit_s
from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.matching import instances
from commbench.jobs.rank_rows import lacks_communication
from commbench.jobs.record import Job
from commbench.jobs.simulation.model import Edit, step_model

NETWORK = Kind(
    "network",
    "A faster network",
    99,
    "commbench replay shows whether the job's calls get the network's speed.",
    fault=False,
)


@NETWORK.in_jobs
def _twice_as_fast(job: Job) -> Changes:
    if not (model := step_model(job)):
        return
    factors = {call: 0.5 for call in model.calls if not job.is_on_host(call)}
    if rate_bit_s := link_bit_s(job.link):
        # An emulated rate limits only the time on the wire, and not Gloo's copies.
        for one in instances(job):
            # Gloo runs a reduce-scatter as an all-reduce.
            known = COLLECTIVES.get(one.first.operation.replace("reduce-scatter", "allreduce"))
            bits = (
                8 * (one.size_bytes or 0) * (known.bus_factor(one.group.size or 2) if known else 0)
            )
            for call in one.calls.values():
                factors[call] = (
                    1 - min(bits / rate_bit_s / max(model.transfer_s(call), 1e-9), 1) / 2
                )
    edit = None if lacks_communication(job) else Edit(transfers=factors)
    yield Change("A network twice as fast.", edit, is_always_listed=True)
