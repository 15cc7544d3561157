"""What tells one call from another in a store, across processes, machines and releases.

It has two parts. A digest covers the data, the network, the other arguments and the names of the
results. A user's code has no stable text, so a few entries of the kernel itself stand for it.
"""

import dataclasses
import enum
import hashlib
import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.node import Node
from ntkbatch._core.traits import KernelFunction
from ntkbatch._engine.analysis.call import Call, Role
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._engine.planning.programs import Programs

_SAMPLE_POSITIONS = ((0, 0), (0, 1), (0.5, 0.25), (1, 0.625))


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: str
    samples: list[str]
    """As text, since JSON has no NaN."""

    @classmethod
    def of(cls, bounds: Sequence[Bound], names: Sequence[str], shape: Any) -> Self:
        digests: dict[int, str] = {}
        words = [repr((tuple(shape), tuple(names)))]
        for bound in bounds:
            call = bound.call
            words.append("x2 is None" if call.form.alone else "x2 is given")
            for role, operand in zip(call.form.roles, call.operands, strict=True):
                if role != Role.SHARED:
                    key = id(operand)
                    words.append(digests.get(key) or digests.setdefault(key, _digest(operand)))
            if isinstance(call.function, KernelFunction):
                words.append(_text(call.function))
            words.append(_text(_named_arguments(call)))
        digest = hashlib.sha256("\n".join(words).encode()).hexdigest()
        return cls(digest, [repr(value) for bound in bounds for value in _samples(bound)])

    def difference(self, stored: "Fingerprint", dtype: Any) -> str | None:
        if self.digest != stored.digest or len(self.samples) != len(stored.samples):
            return "other data, another network, or other arguments"
        ours, theirs = (np.array(list(map(complex, f.samples))) for f in (self, stored))
        # Each group of positions is one output of one network, and has a scale of its own.
        ours, theirs = (values.reshape(-1, len(_SAMPLE_POSITIONS)) for values in (ours, theirs))
        scale = np.abs(np.where(np.isfinite(theirs), theirs, 0)).max(1, keepdims=True)
        tolerance = (1e-10 if np.dtype(dtype) == np.float64 else 1e-5) * scale
        if not np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True).all():
            return "another kernel function"
        return None


def _digest(operand: Any) -> str:
    if isinstance(operand, jax.Array) and not isinstance(operand.dtype, np.dtype):
        operand = jax.random.key_data(operand)
    port = transfer.describe(operand)
    digest = hashlib.sha256(repr((port.shape, port.dtype.name)).encode())
    for window in transfer.slabs(port.shape, port.dtype.itemsize):
        part = np.asarray(transfer.read(operand, port, window), port.dtype)
        digest.update(part.tobytes(order="C"))
    return digest.hexdigest()


def _named_arguments(call: Call) -> dict[str, Any]:
    """The same whether an argument came by position or by keyword."""
    try:
        names = list(inspect.signature(call.function).parameters)[2:]
    except (TypeError, ValueError):
        names = []
    named = {names[i] if i < len(names) else str(i): x for i, x in enumerate(call.args)}
    named |= call.kwargs
    named.pop("backend", None)  # It chooses how a kernel is computed, not which kernel it is.
    if "get" in named:
        named["get"] = jax.tree.map(lambda x: x.lower() if isinstance(x, str) else x, named["get"])
    return {name: value for name, value in named.items() if value is not None}


def _text(value: Any) -> str:
    """A layer is written as its public name and the arguments that differ from their defaults.

    So a later release may add arguments, or store them otherwise, and still resume.
    """
    if isinstance(value, Node):
        name, arguments = type(value).__name__, {}
        for key, parameter in inspect.signature(type(value)).parameters.items():
            text, default = _text(getattr(value, key, None)), _text(parameter.default)
            if text not in (default, f"[{default}]"):
                arguments[key] = text
        if isinstance(value, KernelFunction) or name.startswith("_"):
            return ",".join(arguments.values())
        return f"{name}({','.join(f'{key}={arguments[key]}' for key in sorted(arguments))})"
    if isinstance(value, numbers.Real) or (arrays.is_array(value) and _is_real_scalar(value)):
        return repr(float(value))  # type: ignore[arg-type]
    if arrays.is_array(value):
        return _digest(arrays.as_array(value))
    if isinstance(value, Mapping):
        return f"{{{','.join(sorted(f'{key}:{_text(item)}' for key, item in value.items()))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    if value is None or isinstance(value, str | slice | enum.Enum | complex):
        return str(getattr(value, "value", value))
    leaves = jax.tree.leaves(value)  # Of a function or another object, the samples must tell.
    return "?" if len(leaves) == 1 and leaves[0] is value else _text(leaves)


def _is_real_scalar(array: Any) -> bool:
    return getattr(array, "shape", None) == () and getattr(array.dtype, "kind", "") in tuple("biuf")


def _samples(bound: Bound) -> list[complex | float]:
    job = bound.tiled.job
    if job.is_empty:
        return []
    compute = job.compute
    if not job.untraceable:
        compute = job.memo.setdefault("pair", Programs(job, job.home)).one_tile((1, 1), job.home)
    entries = []
    for position in _SAMPLE_POSITIONS:
        origin = [
            round(share * (size - 1)) for share, size in zip(position, job.sizes, strict=True)
        ]
        blocks = [
            _entry(operand, port, origin)
            for port, operand in zip(job.inputs, bound.operands, strict=True)
        ]
        if not job.untraceable:
            blocks = jax.device_put(blocks, job.home)
        results = compute(np.array(origin, np.int32), *blocks)
        entries.append([(np.asarray(block) * np.float64(1)).sum().item() for block in results])
    return [value for output in zip(*entries, strict=True) for value in output]


def _entry(operand: Any, port: BlockSpec, origin: Sequence[int]) -> Any:
    window = port.window([slice(index, index + 1) for index in origin])
    return transfer.read(operand, port, window if port.shape else ...)
