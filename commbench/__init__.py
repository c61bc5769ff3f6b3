"""What communication costs in multi-device training, and which chunk size to use.

run = commbench.run("allreduce", sizes="1M..64M")
commbench.summarize(run)
commbench.plot("results")
"""

from commbench.api import (
    compare,
    diagnose,
    fit,
    import_logs,
    load,
    plan,
    plot,
    predict,
    profile,
    report,
    run,
    run_suite,
    summarize,
    tune,
)
from commbench.core.errors import RunError, UsageError
from commbench.core.version import __version__

__all__ = [
    "RunError",
    "UsageError",
    "__version__",
    "compare",
    "diagnose",
    "fit",
    "import_logs",
    "load",
    "plan",
    "plot",
    "predict",
    "profile",
    "report",
    "run",
    "run_suite",
    "summarize",
    "tune",
]
