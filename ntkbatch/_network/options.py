"""The options of `kernel_fn` as one value, and the keywords that travel on to the layers."""

import contextlib
import contextvars
import numbers
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np

from ntkbatch._backends import dispatch
from ntkbatch._core import arguments
from ntkbatch._core import get as getting
from ntkbatch._core.spelling import check_keywords, suggestion
from ntkbatch._network.requirements import DEFAULT_AXES, Bool, Requirements
from ntkbatch._network.rule import KernelRule, requirements_of
from ntkbatch._network.state import Keywords

BACKEND_NAMES = ("auto", *dispatch.BACKENDS, "reference")
_NAMES = (
    *("x2", "get", "pattern", "mask_constant", "diagonal_batch", "diagonal_spatial"),
    *("backend", "compute_dtype", "batch_axis", "channel_axis", "rng"),
)
_passed: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "passed", default=frozenset()
)


class KernelOptions(NamedTuple):
    """All that a call of `kernel_fn` says beside its examples, checked and in one spelling."""

    get: getting.Get
    diagonal_batch: bool | None
    diagonal_spatial: bool | None
    backend: str
    compute_dtype: np.dtype | None
    requirements: Requirements
    """The network's, with the axes that the call names."""
    keywords: Keywords

    @classmethod
    def checked(cls, layer: KernelRule, get: object, given: Keywords) -> Self:
        check_names("kernel_fn", given, _NAMES, layer)
        given, requirements = dict(given), requirements_of(layer)
        for name in DEFAULT_AXES:
            if (axis := given.pop(name, None)) is not None:
                requirements = requirements.with_axis(name, arguments.integer(name, axis))
        if (backend := given.pop("backend", "auto")) not in BACKEND_NAMES:
            raise ValueError(
                f"{backend!r} is not a backend. {suggestion(str(backend), BACKEND_NAMES)}"
            )
        flags = [given.pop(name, None) for name in ("diagonal_batch", "diagonal_spatial")]
        batch, spatial = (flag if flag is None else bool(flag) for flag in flags)
        dtype = _checked_dtype(given.pop("compute_dtype", None))
        keywords = (given if requirements.foreign else {}) | {
            "pattern": given.get("pattern"),
            "mask_constant": checked_mask_constant(given.get("mask_constant")),
        }
        return cls(getting.canonical(get), batch, spatial, backend, dtype, requirements, keywords)

    @property
    def dtype(self) -> np.dtype:
        if self.compute_dtype is None:
            return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
        return self.compute_dtype

    @property
    def fields(self) -> tuple[str, ...]:
        """Those of `Kernel` that are asked for."""
        return getting.names_in(self.get)

    @property
    def ntk(self) -> bool:
        return "ntk" in self.fields

    @property
    def cuts_diagonal(self) -> bool:
        """Whether only equal positions are asked for, of a network that starts by pooling."""
        needs = self.requirements.diagonal
        return bool(self.diagonal_spatial) and needs is not None and needs.input == Bool.MAYBE

    def outline(self) -> Self:
        """With as much of the keywords as a dry run reads: which of their parts are None."""
        pattern, constant = (self.keywords[name] for name in ("pattern", "mask_constant"))
        if isinstance(pattern, list | tuple):
            pattern = tuple(None if part is None else True for part in pattern)
        elif pattern is not None:
            pattern = True
        keywords = {"pattern": pattern, "mask_constant": None if constant is None else True}
        return self._replace(keywords=keywords)

    def key(self) -> Hashable:
        """Equal for calls that one compiled program can serve."""
        diagonal = self.diagonal_batch, self.diagonal_spatial
        keywords = tuple(self.outline().keywords.values())
        return (
            frozenset(self.fields),
            diagonal,
            self.backend,
            self.dtype,
            self.requirements,
            keywords,
        )


def check_names(
    who: str,
    given: Collection[str],
    known: Collection[str],
    layer: KernelRule,
    check: Callable[[str, Collection[str], Collection[str]], None] = check_keywords,
) -> None:
    """Runs `check` on the keywords that no layer can take. A user's own layer may take any."""
    unknown = [name for name in given if name not in known and name not in _passed.get()]
    if unknown and not requirements_of(layer).foreign:
        check(who, unknown, known)


@contextlib.contextmanager
def passing(names: Collection[str]) -> Iterator[None]:
    """While a user's layer runs: it may hand its keywords on to layers of ours that it wraps."""
    token = _passed.set(_passed.get() | set(names))
    try:
        yield
    finally:
        _passed.reset(token)


def checked_mask_constant(value: object) -> float | jax.core.Tracer | jax.ShapeDtypeStruct | None:
    """As a Python float where possible, which is then compared in each input's own precision."""
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) and not value.shape:
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not value.shape:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"`mask_constant` must be the one number (or NaN) that marks hidden entries, but is "
            f"{value!r}."
        )
    return float(value)


def _checked_dtype(dtype: str | np.dtype | type | None) -> np.dtype | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(dtype) in (np.float32, np.float64):
            return np.dtype(dtype)
    raise ValueError(f'`compute_dtype` must be None, "float32" or "float64", but is {dtype!r}.')
