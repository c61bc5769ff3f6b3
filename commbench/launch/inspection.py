"""Learns the size of a model whose code only a process with torch can run."""

from __future__ import annotations

from commbench.launch.local import run_local
from commbench.spec.errors import RunError, UsageError
from commbench.spec.events import Event, Inspected
from commbench.spec.models import ModelProfile
from commbench.spec.plan import Inspection


def inspect_model(inspection: Inspection, verbose: bool) -> ModelProfile:
    """One process does it, so an error in the model shows once, and before any rank starts."""
    events: list[Event | None] = []
    try:
        run_local(inspection, events.append, verbose)
    except RunError as error:
        raise UsageError(str(error), error.details) from None
    for event in events:
        if isinstance(event, Inspected):
            return event.model
    raise UsageError(f"--model {inspection.name} ended its process while it was being built.")
