"""Learns the size of a model whose code only a process with torch can run."""

from __future__ import annotations

from commbench.core.errors import RunError, UsageError
from commbench.core.models import ModelProfile
from commbench.core.plan import Inspection
from commbench.launch.events import Inspected, Report
from commbench.launch.site import Site
from commbench.launch.watch import carry_out


def inspect_model(site: Site, inspection: Inspection, env: dict[str, str]) -> ModelProfile:
    """One process does it, so an error in the model shows once, and before any rank starts."""
    reports: list[Report | None] = []
    try:
        site.restart(inspection.world, env, inspection.sampling.timeout_s)
        carry_out(site, inspection, reports.append)
    except RunError as error:
        # Under a launcher, another rank can die meanwhile, through no fault of the model.
        if str(error).startswith("Rank"):
            raise
        raise UsageError(str(error), error.details) from None
    finally:
        site.dismiss()
    return next(report.model for report in reports if isinstance(report, Inspected))
