"""Python imports this at startup in every process of the job, because it is on PYTHONPATH."""

import importlib.util
import os
import sys

import commbench_hook

_here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _here]
commbench_hook.install()

# This module hides the user's own, which must still run.
_ours = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _ours)
