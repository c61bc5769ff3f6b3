"""Passes a `build` function from the Python API to the ranks, which are other processes."""

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from commbench.core.errors import UsageError

_VARIABLE = "COMMBENCH_MODEL_FUNCTION"


@contextmanager
def model_by_name(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`options` with a name in place of a function. Ranks that start meanwhile can load it."""
    build = options.get("model")
    if not callable(build):
        yield dict(options)
        return
    if hasattr(build, "named_parameters"):
        raise UsageError("model: give a function that returns (model, inputs), not the model.")
    # It also takes a function from a notebook, which a rank could not import.
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(build)
    except Exception as error:
        raise UsageError(f"model: the function cannot be sent to the ranks ({error}).") from None
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump((sys.path, pickled), file)
        file.flush()
        os.environ[_VARIABLE] = file.name
        try:
            yield {**options, "model": _name_of(getattr(build, "func", build))}
        finally:
            del os.environ[_VARIABLE]


def _name_of(build: Any) -> str:
    module, name = (getattr(build, key, None) or "model" for key in ("__module__", "__name__"))
    return f"{re.sub(r'[^A-Za-z0-9_.]', '_', module)}:{name.strip('<>')}"


def passed_function() -> Callable[..., Any] | None:
    if _VARIABLE not in os.environ:
        return None
    paths, pickled = pickle.loads(Path(os.environ[_VARIABLE]).read_bytes())
    sys.path += [path for path in paths if path not in sys.path]
    build: Callable[..., Any] = pickle.loads(pickled)
    return build
