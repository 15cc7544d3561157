"""Whether a call can be tiled, and how long that answer and its programs may be kept.

Our own code, and what a jaxpr proves, hold for any data. All else is checked in each call.
"""

import contextlib
from collections.abc import Iterator

import jax

from ntkbatch._engine.analysis import call_shapes, separability, tiled_call
from ntkbatch._engine.analysis.call import Call
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.analysis.layout import NotTileable
from ntkbatch._engine.analysis.narrowing import Narrowing
from ntkbatch._engine.analysis.separability import Reading
from ntkbatch._engine.analysis.spot_check import SpotCheck
from ntkbatch._engine.analysis.tiled_call import TiledCall, computing_on
from ntkbatch._engine.options import BATCH_ONLY, BatchOptions
from ntkbatch._jaxpr import comparison, staleness
from ntkbatch._runtime.devices import device_of

_TOO_NARROW = "it begins in NumPy, and these examples need the precision that JAX would cut"


class Analysis:
    """What is known of all calls with one structure. It holds none of their arrays."""

    def __init__(self, call: Call, options: BatchOptions, traced: bool) -> None:
        self._options, self._traced = options, traced
        self._home = device_of(*call.operands)
        self._tiled: dict[tuple[str | None, bool], TiledCall] = {}
        self._check = self._watch = self._narrowing = None
        may_skip_jax = options.strategy in ("auto", BATCH_ONLY)
        with computing_on(self._home), _refusing():
            shapes = call_shapes.infer(call, traced, may_skip_jax, options.memory_limit)
            is_compiled = shapes.foreign is not None and not shapes.untraceable
            if is_compiled and may_skip_jax and not traced:
                narrowing = Narrowing(shapes, call.operands)
                if narrowing.matters(call.operands):
                    shapes = call_shapes.untraced(shapes, call, _TOO_NARROW)
                else:
                    self._narrowing = narrowing
            self.shapes, self._reading = _read(shapes)
            shapes = self.shapes
            if not self._reading.proven:
                self._check = SpotCheck(shapes, self._reading, options)
            if not (shapes.is_known or shapes.untraceable):
                self._watch = staleness.Watch(call.static_parts(), self._digest)
            self._samples = self._sampled(call) if shapes.untraceable else None

    def serves(self, call: Call) -> bool:
        """Whether the function is still what it was, for a call with the same key."""
        if not call.form.has_objects_of(self.shapes.form):
            return False
        if self._narrowing is not None and self._narrowing.matters(call.operands):
            return False
        if self._watch is not None:
            # Under a transform the rules for derivatives matter too, and no digest shows them.
            return self._watch.is_unchanged(None if self._traced else self._digest)
        with contextlib.suppress(Exception):  # Whatever is wrong will be met again, and reported.
            return self._samples is None or self._samples == self._sampled(call)
        return False

    def tiled(self, call: Call) -> tuple[TiledCall, list[jax.Array]]:
        """`call` in tiles, or whole if it must be, and the tracers that its function captures."""
        shapes, obstacle, compares = self.shapes, None, self.shapes.traits.compares_sets
        if self._check is None and self._tiled:
            return next(iter(self._tiled.values())), []
        if self._check is not None:
            with computing_on(self._home), _refusing():
                try:
                    compares |= self._check.compares_sets(call)
                except NotTileable as error:
                    if shapes.untraceable:
                        raise
                    obstacle = str(error)
        if (obstacle, compares) in self._tiled:
            return self._tiled[obstacle, compares], []
        if obstacle:
            with computing_on(self._home):
                shapes = shapes.uncut(obstacle)
        tiled, captured = tiled_call.build(
            call,
            shapes,
            self._options,
            self._traced,
            compares=compares and not shapes.obstacle and all(shapes.sizes),
            one_set_differs=self._reading.one_set_differs,
        )
        if not captured:
            self._tiled[obstacle, compares] = tiled
        return tiled, captured

    def _digest(self) -> object:
        shapes = self.shapes
        modes = {*shapes.plainest_calls(), *self._reading.modes}
        return {mode: comparison.digest(shapes.trace(*mode)) for mode in modes}

    def _sampled(self, call: Call) -> object:
        """A function that JAX cannot trace runs anew for each tile, but may change its shapes."""
        if 0 in self.shapes.sizes:
            return object()
        return [self.shapes.sample(*mode, call.operands) for mode in self.shapes.plainest_calls()]


def _read(shapes: CallShapes) -> tuple[CallShapes, Reading]:
    settled = Reading(proven=True, one_set_differs=False)
    if 0 in shapes.sizes and any(spec.nbytes for spec in shapes.layout.ports.values()):
        return shapes.uncut("one of the sets is empty"), settled
    if shapes.obstacle or 0 in shapes.sizes or shapes.is_known or shapes.traits.separable:
        return shapes, settled
    if shapes.untraceable or shapes.foreign is None:  # Ours have read their own jaxprs.
        return shapes, Reading()
    try:
        return shapes, separability.read(shapes)
    except NotTileable as error:
        return shapes.uncut(str(error)), settled


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotTileable as error:
        raise ValueError(
            f"The kernel function cannot be computed in tiles, because {error}. Call it directly."
        ) from None
