"""A kernel function with the options of `batch`: the engine as sweeps and prediction see it."""

import dataclasses
import functools
import inspect
import pathlib
from collections.abc import Callable
from typing import Any, Self

import jax

from ntkbatch._core import cache, compat
from ntkbatch._core.traits import KernelFunction
from ntkbatch._core.types import PyTree
from ntkbatch._engine.analysis import call
from ntkbatch._engine.analysis.tiled_call import Bound, TiledCall
from ntkbatch._engine.analysis.verdict import Analysis
from ntkbatch._engine.disk import writing
from ntkbatch._engine.options import BatchOptions
from ntkbatch._engine.running import execution, primitive
from ntkbatch._runtime.devices import device_of

_JITTED: Any = type(jax.jit(abs))


@dataclasses.dataclass(frozen=True, eq=False)
class Tiler:
    """Call it as you would `kernel_fn`."""

    kernel_fn: Callable[..., object]
    options: BatchOptions
    out: pathlib.Path | None = None
    added: dict[str, object] = dataclasses.field(default_factory=dict)
    """Keywords that every call gets."""
    programs: cache.ProgramCache = dataclasses.field(default_factory=cache.ProgramCache)
    """Those of a user's function. Ours share theirs with every function of their structure."""

    @functools.cached_property
    def function(self) -> Callable[..., object]:
        """One of our kernel functions from under `jit` and `partial`, or else `kernel_fn`."""
        return _unwrapped(self.kernel_fn)[0]

    @functools.cached_property
    def keywords(self) -> dict[str, object]:
        """What `function` is given in every call."""
        return _unwrapped(self.kernel_fn)[1] | self.added

    def with_function(self, kernel_fn: Callable[..., object]) -> Self:
        return dataclasses.replace(self, kernel_fn=kernel_fn, programs=cache.ProgramCache())

    def with_options(self, **changes: Any) -> Self:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_store(self, out: pathlib.Path | None) -> Self:
        return dataclasses.replace(self.with_options(to_disk=out is not None), out=out)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self.run(self.bind(args, kwargs))

    def run(self, bound: Bound) -> PyTree:
        if self.out is not None:
            return writing.write(self.out, {}, [bound])
        run = primitive.bind if bound.traced else execution.execute
        return bound.tiled.layout.assemble(run(bound.tiled.job, bound.operands), bound.x1_is_x2)

    def bind(self, args: tuple[object, ...], kwargs: dict[str, object], runs: bool = True) -> Bound:
        """The call with these arguments, read and ready to run."""
        traced, kwargs = compat.is_tracing(), self.keywords | kwargs
        split = functools.partial(call.split, self.function, args, kwargs, self._data_names)
        parts = split()
        if parts.ambiguous:
            parts = self._inputs_or_rows(parts, functools.partial(split, as_rows=True), traced)
        tiled, captured = self._tiled(parts, traced)
        if traced and self.out is not None:
            raise ValueError(
                "`out=` writes to disk, which cannot be done under `jit`, `vmap` or `grad`. Call "
                "it outside them; for many networks, use `sweep(..., out=...)`."
            )
        operands, x1_is_x2 = tiled.operands(parts, captured, runs)
        return Bound(parts, tiled, operands, x1_is_x2, traced)

    def _tiled(self, parts: call.Call, traced: bool) -> tuple[TiledCall, list[jax.Array]]:
        function, programs = self.function, self.programs
        if isinstance(function, KernelFunction):
            programs = cache.programs_for(function, cache.structure_of(function))
        key = self._key(parts, traced)
        analysis = programs.get(key)
        if analysis is None or not analysis.serves(parts):
            analysis = Analysis(parts, self.options, traced)
        tiled, captured = analysis.tiled(parts)
        if key is not None and not captured:
            programs[key] = analysis
        return tiled, captured

    def _inputs_or_rows(
        self, as_inputs: call.Call, split_rows: Callable[[], call.Call], traced: bool
    ) -> call.Call:
        """A list of arrays is several inputs, unless it cannot be and can be the rows of one."""
        key = self._key(as_inputs, traced)
        if key is not None and ("rows", key) in self.programs:
            return split_rows()
        failure = whole = None
        try:
            whole = self._tiled(as_inputs, traced)[0].job
            if whole.obstacle is None:
                return as_inputs
        except Exception as error:
            failure = error
        try:
            as_rows = split_rows()
            job = self._tiled(as_rows, traced)[0].job
        except Exception as error:
            if failure is None:
                return as_inputs
            failure.add_note(f"With the list taken as the rows of one input: {error}")
            raise failure from None
        if whole is not None:  # The function takes both, but only rows may be cut.
            shapes = [[spec.shape for spec in each.outputs] for each in (whole, job)]
            if job.obstacle or shapes[0] != shapes[1]:
                return as_inputs
        self.programs["rows", key] = True
        return as_rows

    def _key(self, parts: call.Call, traced: bool) -> tuple[object, ...] | None:
        key = parts.key()
        context = compat.tracing_context(), device_of(*parts.operands), parts.is_pinned()
        return None if key is None else (key, self.options, traced, context)

    def _data_names(self) -> tuple[str, str]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except (TypeError, ValueError):
            return "x1", "x2"
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return ("x1", "x2") if len(names) < 2 or "x1" in names else (names[0], names[1])


def _unwrapped(function: Callable[..., object]) -> tuple[Callable[..., object], dict[str, object]]:
    """One of our kernel functions from under `jit` and `partial`, or else `function` itself."""
    inner: Any = function
    keywords: dict[str, object] = {}
    while not isinstance(inner, KernelFunction):
        if isinstance(inner, functools.partial) and not inner.args:
            keywords = inner.keywords | keywords
            inner = inner.func
        elif type(inner) is _JITTED:
            inner = inner.__wrapped__
        else:
            return function, {}
    return inner, keywords
