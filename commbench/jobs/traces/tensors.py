"""The shapes and types of the tensors that events name."""

from typing import Any

import msgspec

from commbench.jobs.record import ELEMENT_BYTES
from commbench.jobs.traces.events import Event
from commbench.tuning.buckets import Gradient

# The names in kernels' arguments, and the C++ names in operators' arguments.
_SPELLINGS = {
    "float32": ("float",),
    "float64": ("double",),
    "float16": ("half",),
    "bfloat16": ("bfloat16",),
    "int8": ("char", "signed char"),
    "uint8": ("byte", "unsigned char"),
    "int16": ("short", "short int"),
    "int32": ("int",),
    "int64": ("long", "long int", "long long"),
    "bool": ("bool",),
    "float8": ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    "complex64": ("complexfloat", "complex<float>"),
}
_DTYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
MAX_ELEMENTS = 2**47


def dtype_of(spelling: Any) -> str | None:
    return _DTYPES.get(str(spelling).lower().removeprefix("c10::"))


def input_tensors(event: Event) -> list[Gradient]:
    """Empty unless shapes were recorded."""
    try:
        shapes = msgspec.json.decode(event.args.dims, type=list[tuple[int, ...]])
        dtypes = map(dtype_of, msgspec.json.decode(event.args.types, type=list[str]))
    except msgspec.ValidationError:
        return []
    pairs = zip(shapes, dtypes, strict=False)
    tensors = (Gradient(shape, dtype, ELEMENT_BYTES[dtype]) for shape, dtype in pairs if dtype)
    return [tensor for tensor in tensors if 0 <= tensor.elements < MAX_ELEMENTS]
