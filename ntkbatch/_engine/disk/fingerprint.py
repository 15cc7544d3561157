"""What tells one call from another in a store, across processes, machines and releases.

It has three parts. A digest covers the data, the network, the other arguments and the names of the
results. A user's code is described by its constants. And a few entries of the kernel itself stand
for whatever neither of them sees.
"""

import dataclasses
import enum
import hashlib
import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from ntkbatch._core import arrays, constants
from ntkbatch._core.node import Node
from ntkbatch._core.traits import KernelFunction
from ntkbatch._core.types import Shape
from ntkbatch._engine.analysis.call import Call, Role
from ntkbatch._engine.analysis.tiled_call import Bound
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._engine.jobs.transfer import Operand
from ntkbatch._engine.planning.programs import Programs

_SAMPLE_POSITIONS = ((0, 0), (0, 1), (0.5, 0.25), (1, 0.625))
_EXACT_DATA = "data as given"
"""Among the constants, since a store that lacks it must still open."""


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: str
    samples: list[str]
    """As text, since JSON has no NaN."""
    constants: dict[str, str]
    """Those of the user's code, by path. Only paths that two calls share are compared."""

    @classmethod
    def of(cls, bounds: Sequence[Bound], names: Sequence[str], shape: Shape) -> Self:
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
        digest = _hash("\n".join(words))
        before = _constants(bounds)
        samples = [repr(value) for bound in bounds for value in _samples(bound)]
        kept = cls(digest, samples, before).without_changing(bounds).constants
        return cls(digest, samples, kept | _exact_data(bounds))

    def extended(self, settings: Mapping[str, object]) -> Self:
        """With more that tells two calls apart: arrays, networks and plain values."""
        return dataclasses.replace(self, digest=_hash(self.digest + _text(settings)))

    def without_changing(self, bounds: Sequence[Bound]) -> Self:
        """What a function changes by running, such as a counter or a cache, is no constant."""
        now = _constants(bounds) if self.constants else {}
        changed = {path for path, text in self.constants.items() if now.get(path) != text}
        changed.discard(_EXACT_DATA)
        items = tuple(f"{path}[{start}" for path in changed for start in "0123456789(")
        kept = {
            path: text
            for path, text in self.constants.items()
            if path not in changed and not path.startswith(items)
        }
        return dataclasses.replace(self, constants=kept)

    @property
    def values(self) -> np.ndarray:
        """The samples, with a row for each output of each network."""
        return np.array(list(map(complex, self.samples))).reshape(-1, len(_SAMPLE_POSITIONS))

    def difference(self, stored: "Fingerprint", dtype: np.dtype) -> str | None:
        exact = {each.constants.get(_EXACT_DATA) for each in (self, stored)} - {None}
        if (
            self.digest != stored.digest
            or len(self.samples) != len(stored.samples)
            or len(exact) > 1
        ):
            return "other data, another network, or other arguments"
        for path, text in self.constants.items():
            if stored.constants.get(path, text) != text:
                was = stored.constants[path]
                change = f"was {was}, and is now {text}" if was[0] != "#" else "has changed"
                return f"another kernel function: `{path}` {change}"
        tolerance = (1e-10 if dtype == np.float64 else 1e-5) * largest(stored.values, 1)[:, None]
        if not np.isclose(self.values, stored.values, 0, tolerance, equal_nan=True).all():
            return "another kernel function"
        return None


def largest(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The greatest magnitude among those that are finite."""
    return np.abs(values).max(axis, initial=0, where=np.isfinite(values))


def _constants(bounds: Sequence[Bound]) -> dict[str, str]:
    texts = {}
    for index, bound in enumerate(bounds):
        for name, value in _users_code(bound.call):
            for path, constant in constants.of(value, name).items():
                if not (constant is bound.call.function and isinstance(constant, KernelFunction)):
                    texts[f"{index}:{path}" if index else path] = _shown(constant)
    return texts


def _exact_data(bounds: Sequence[Bound]) -> dict[str, str]:
    """The digest is of the data in JAX's types, but an uncompiled function gets all their bits."""
    digests: dict[int, str] = {}
    words = [
        digests.get(id(operand)) or digests.setdefault(id(operand), _digest(operand, spec))
        for bound in bounds
        if bound.tiled.job.untraceable
        for spec, operand in zip(bound.tiled.job.inputs, bound.call.operands, strict=False)
        if spec.dtype.itemsize > transfer.describe(operand).dtype.itemsize
    ]
    return {_EXACT_DATA: f"#{_hash(' '.join(words))[:24]}"} if words else {}


def _shown(constant: object) -> str:
    """A number as itself. Anything else may be long, or a secret."""
    text = _constant_text(constant).removesuffix(".0")
    is_number = isinstance(constant, numbers.Number) or _is_real_scalar(constant)
    return text if is_number else f"#{_hash(text)[:24]}"


def _constant_text(constant: object) -> str:
    """A function may use its own arrays in NumPy, so they count as they are, not as JAX's."""
    if isinstance(constant, np.ndarray) and constant.ndim:
        digest = hashlib.sha256(repr((constant.shape, constant.dtype.name)).encode())
        for window in transfer.slabs(constant.shape, constant.itemsize):
            digest.update(constant[window].tobytes(order="C"))
        return digest.hexdigest()
    if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
        return repr(constant.shape)
    if isinstance(constant, tuple):
        return f"[{','.join(map(_constant_text, constant))}]"
    if isinstance(constant, jax.Array) and constant.is_deleted():
        return "deleted"
    if isinstance(constant, bytes | np.ndarray | np.generic | numbers.Number):
        return repr(np.asarray(constant).item()).removesuffix(".0")
    return _text(constant)


def _users_code(call: Call) -> Iterator[tuple[str, object]]:
    """The function, and those of its arguments that are more than data."""
    yield "kernel_fn", call.function
    for name, argument in _named_arguments(call).items():
        parts = jax.tree_util.tree_leaves_with_path(
            argument, lambda part: not isinstance(part, Mapping | list | tuple) or callable(part)
        )
        for keys, part in parts:
            if not (arrays.is_array(part) or isinstance(part, numbers.Number | str | None)):
                yield name + jax.tree_util.keystr(keys), part


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _digest(operand: Operand, given: BlockSpec | None = None) -> str:
    if isinstance(operand, jax.Array) and not isinstance(operand.dtype, np.dtype):
        operand = jax.random.key_data(operand)
    spec = transfer.describe(operand) if given is None else given
    digest = hashlib.sha256(repr((spec.shape, spec.dtype.name)).encode())
    for window in transfer.slabs(spec.shape, spec.dtype.itemsize):
        part = np.asarray(transfer.read(operand, spec, window), spec.dtype)
        digest.update(part.tobytes(order="C"))
    return digest.hexdigest()


def _named_arguments(call: Call) -> dict[str, object]:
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
            if key == "kernel_fn" and key not in vars(value):
                continue  # Every layer answers to this name, with a function that holds the layer.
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


def _is_real_scalar(array: object) -> bool:
    kind = getattr(getattr(array, "dtype", None), "kind", "")
    return getattr(array, "shape", None) == () and kind in tuple("biuf")


def _samples(bound: Bound) -> list[complex]:
    job = bound.tiled.job
    if job.is_empty:
        return []
    origins = [
        [round(share * (size - 1)) for share, size in zip(position, job.sizes, strict=True)]
        for position in _SAMPLE_POSITIONS
    ]
    by_output = zip(*(entry(bound, origin) for origin in origins), strict=True)
    return [value for output in by_output for value in output]


def entry(bound: Bound, origin: Sequence[int]) -> list[complex]:
    """Each output for one pair of examples, summed over any other axes."""
    job, spans = bound.tiled.job, [slice(index, index + 1) for index in origin]
    blocks = [
        transfer.read(operand, spec, spec.window(spans) if spec.shape else ...)
        for spec, operand in zip(job.inputs, bound.operands, strict=True)
    ]
    compute = job.compute
    if not job.untraceable:
        compute = job.memo.setdefault("pair", Programs(job, job.home)).one_tile((1, 1), job.home)
        blocks = jax.device_put(blocks, job.home)
    results = compute(np.array(origin, np.int32), *blocks)
    return [(np.asarray(block) * np.float64(1)).sum().item() for block in results]
