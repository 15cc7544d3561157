"""Scratch that XLA's memory analysis leaves out.

On a CPU, XLA hands whole groups of operations to a library (YNNPACK, or XNNPACK before it), which
allocates for itself. Whether it stores an intermediate array cannot be told from outside, so the
largest one is assumed to be stored.
"""

import math
import re

_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=(%[\w.-]+).*__[xy]nn_fusion")
_INTERMEDIATE = re.compile(
    r"^\s+%\S+ = [a-z]+(\d+)\[([\d,]*)\]\S* (?!parameter|constant|broadcast|bitcast)", re.MULTILINE
)


def library_scratch(program_text: str) -> int:
    """Bytes, from the text of a compiled program."""
    largest = 0
    for name in set(_LIBRARY_CALL.findall(program_text)):
        start = program_text.find(f"\n{name} (")
        body = program_text[start : program_text.find("\n}", start)]
        for bits, shape in _INTERMEDIATE.findall(body):
            size = math.prod(int(side) for side in shape.split(",") if side)
            largest = max(largest, size * int(bits) // 8)
    return largest
