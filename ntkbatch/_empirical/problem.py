"""One call of an empirical kernel function: what is learnt about it, and its computation."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from ntkbatch._core import compat, symbolic
from ntkbatch._core.matmul import full_precision
from ntkbatch._core.node import Node
from ntkbatch._core.traits import Traits
from ntkbatch._core.types import Shape
from ntkbatch._empirical import examples, method_choice, methods
from ntkbatch._empirical.axes import Axes
from ntkbatch._empirical.examples import Examples, Study, nominal
from ntkbatch._empirical.finite_network import Network
from ntkbatch._empirical.methods import NtkImplementation, Recipe
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.sets import Sets, outputs, per_device
from ntkbatch._engine.planning import estimate
from ntkbatch._engine.planning.timing import Machine
from ntkbatch._runtime import memory
from ntkbatch._runtime.devices import default_device

# Under `batch` the methods are tried on tiles up to this side. The scheduler chooses the real one.
_TILE_SIDE = 8
# The share of the limit to aim for. The rest is for the allocator, and for derivatives to come.
_SHARE, _TRACED_SHARE = 1 / 4, 1 / 8


class Settings(NamedTuple):
    """What is decided once for a call, and serves each of its tiles."""

    studies: tuple[Study, Study]
    recipe: Recipe | None
    rows: frozenset[str] | None = None
    """The keywords that are cut with the examples."""


def _free_bytes() -> int:
    """Rounded down to a power of two, so that a program seldom depends on the moment."""
    return 2 ** max(memory.free_on((default_device(),)).bit_length() - 1, 0)


class Problem(Node):
    _children = ("network", "sets", "vmap_axes")
    network: Network
    sets: Sets
    vmap_axes: Mixed
    names: tuple[str, ...]
    """The kernels to compute."""
    trace_axes: tuple[int, ...]
    diagonal_axes: tuple[int, ...]
    implementation: NtkImplementation

    def __init__(self, **fields: object) -> None:
        self._set(**fields)

    @property
    def is_frozen(self) -> bool:
        parts = self.network.params, self.sets.first, self.sets.second
        return all(part is None or part.is_frozen for part in parts)

    def solve(self, settings: Settings | None = None) -> dict[str, object]:
        """The kernels by name, each a tree like the network's outputs."""
        with full_precision():
            if settings is None:
                studies = self._studies()
                trials = self._trials(studies, int(_SHARE * _free_bytes()))
                settings = Settings(studies, trials[0].recipe if trials else None)
            elif not all(study.independent for study in settings.studies):
                # Nothing says what shapes such a network gives on a tile.
                settings = settings._replace(studies=self._studies())
            return self._kernels(settings, self.names)

    def passes(self) -> object:
        """The network's forward and backward passes: all of the user's code that `solve` runs."""

        def run(data: Mixed) -> object:
            forward = functools.partial(outputs, self.network, data=data, rows=self.sets.rows)
            if "ntk" not in self.names:
                return forward(self.network.weights)
            values, pull = jax.vjp(forward, self.network.weights)
            return values, pull(values)

        return [run(data) for data in (self.sets.first, self.sets.second) if data is not None]

    def solve_uncompiled(self) -> dict[str, object]:
        """For a network that needs the values of its inputs, in an `if`, say."""
        with full_precision():
            one, other = (
                examples.by_running(self.network, data, self.sets.rows)
                for data in self.sets.keyed()
            )
            method = self.implementation or NtkImplementation.JACOBIAN_CONTRACTION
            recipe = method_choice.unsplit(method, int(_SHARE * _free_bytes()))
            return self._kernels(Settings((one, other), recipe), self.names)

    def _studies(self) -> tuple[Study, Study]:
        def of(data: Mixed) -> Study:
            return examples.study(self.network, data, self.sets.rows, self.vmap_axes.tree())

        def kind(data: Mixed) -> object:
            return jax.tree.structure(data), [(x.shape, x.dtype) for x in data.arrays]

        first, second = self.sets.first, self.sets.second
        one = of(first)
        other = one if second is None or kind(second) == kind(first) else of(second)
        if one.treedef != other.treedef:
            raise ValueError(
                f"The network gives {one.treedef} for x1 but {other.treedef} for x2. Both need "
                "one structure."
            )
        return one, other

    def _pair(self, studies: Sequence[Study]) -> tuple[Examples, Examples]:
        first, second = self.sets.keyed()
        one = Examples(per_device(self.network, self.sets), first, self.sets.rows, studies[0])
        if second is first:
            return one, one
        return one, dataclasses.replace(one, data=second, study=studies[1])

    def _axes(self, shapes1: Sequence[Shape], shapes2: Sequence[Shape]) -> list[Axes]:
        pairs = zip(shapes1, shapes2, strict=True)
        return [Axes.of(shapes, self.trace_axes, self.diagonal_axes) for shapes in pairs]

    def _kernels(self, settings: Settings, names: Sequence[str]) -> dict[str, object]:
        pair = self._pair(settings.studies)
        every, kernels = self._axes(pair[0].shapes, pair[1].shapes), {}
        if "nngp" in names:
            kernels["nngp"] = methods.nngp(pair, every)
        if "ntk" in names:
            assert settings.recipe is not None
            kernels["ntk"] = [
                methods.ntk(pair, leaf, axes, settings.recipe) for leaf, axes in enumerate(every)
            ]
        return {name: settings.studies[0].treedef.unflatten(k) for name, k in kernels.items()}

    def _trials(
        self, studies: tuple[Study, Study], room: int, tile: method_choice.Tile = ()
    ) -> list[method_choice.Trial]:
        """The methods, tried on tiles up to this one, or else on the whole."""
        if "ntk" not in self.names:
            return []
        if any(symbolic.any_in(x.shape) for x in jax.tree.leaves(self._resized(studies, tile))):
            # There is nothing to count, and this method adapts to each parameter by itself.
            method = self.implementation or NtkImplementation.STRUCTURED_DERIVATIVES
            return [
                method_choice.Trial(method_choice.unsplit(method, room), tile, math.nan, math.nan)
            ]
        sets = self._resized(studies, tile).sets
        sides = zip((sets.first, sets.second or sets.first), studies, strict=True)
        pair = [Examples(self.network, data, sets.rows, study) for data, study in sides]
        every = self._axes(pair[0].shapes, pair[1].shapes)

        def measure(recipe: Recipe, tile: method_choice.Tile) -> estimate.Cost:
            trace = jax.make_jaxpr(lambda part: part._kernels(Settings(studies, recipe), ["ntk"]))
            return estimate.cost_of(trace(self._resized(studies, tile)).jaxpr)

        def entries(method: NtkImplementation) -> tuple[int, int]:
            own = [methods.axes_for(method, axes, pair, leaf) for leaf, axes in enumerate(every)]
            sizes = [axes.sizes(side) for axes in own for side in (0, 1)] or [(1, 1, 1)]
            count = max(math.prod(size[:3]) for size in sizes)
            # A column takes one backward pass, however few are computed together.
            repeats = method != NtkImplementation.NTK_VECTOR_PRODUCTS
            return count, max(size[1] for size in sizes) if repeats else 1

        machine = Machine.of(default_device())
        chooser = method_choice.Chooser(measure, entries, self.network.weights, room, machine)
        return chooser.trials(self.implementation, tile)

    def _resized(self, studies: Sequence[Study], counts: Sequence[int]) -> "Problem":
        if not counts:
            return self
        data = self.sets.first, self.sets.second or self.sets.first
        sets = self.sets.holding(*map(examples.resized, data, (s.inputs for s in studies), counts))
        return self._replace(sets=sets)

    def traits(self, memory_limit: int | None) -> Traits:
        """How `batch` may cut this call, whose arrays may be `ShapeDtypeStruct`s."""
        with full_precision():
            studies = self._studies()
            every = self._axes(studies[0].shapes, studies[1].shapes)
            axis, obstacle = self._tiling(studies, every)
            limit = min(memory_limit or math.inf, _free_bytes())
            tile: method_choice.Tile = ()
            if not obstacle and all(study.independent for study in studies):
                data = self.sets.first, self.sets.second or self.sets.first
                sizes = map(examples.count_of, data, (study.inputs for study in studies))
                tile = tuple(min(nominal(size), _TILE_SIDE) for size in sizes)
            share = _TRACED_SHARE if compat.is_tracing() else _SHARE
            trials = self._trials(studies, int(share * limit), tile)
        proven = all(study.proven for study in studies)
        reason = method_choice.explain(trials) if trials else "The NNGP takes one pass."
        results = list(zip(every, studies[0].outputs, strict=True))
        plain = not any(axes.diagonal for axes in every)
        leading = all(own == 0 and (plain or axes.free == (0,)) for axes, own in results)
        return Traits(
            "xla",
            reason + " The network's jaxpr shows that examples are independent." * proven,
            example_axis=axis,
            diagonal_spatial=not plain,
            obstacle=obstacle,
            opaque=True,
            separable=proven,
            symmetric=proven and leading and self.sets.pairs == self.sets.rows,
            zipped=not obstacle and any(own in axes.diagonal for axes, own in results),
            settings=Settings(studies, trials[0].recipe if trials else None, self.sets.rows),
        )

    def _tiling(self, studies: Sequence[Study], every: Sequence[Axes]) -> tuple[int, str | None]:
        """The axis on which `batch` must cut the inputs, or why it must not."""
        if obstacle := studies[0].obstacle or studies[1].obstacle:
            return 0, obstacle
        axes: set[int | None] = set()
        for data, study in zip((self.sets.first, self.sets.second), studies, strict=True):
            cut = [] if data is None else self.sets.sliced(data)
            for is_cut, axis in zip(cut, study.inputs, strict=False):
                if is_cut or axis is not None:
                    axes.add(axis if is_cut else None)
        if None in axes or len(axes) != 1:
            return 0, (
                "its examples are not on one axis of every input and of every keyword that is "
                "given as `(for_x1, for_x2)`"
            )
        results = list(zip(every, studies[0].outputs, strict=True))
        if any(own in axes.traced for axes, own in results):
            return 0, "`trace_axes` takes the mean over the examples; pass trace_axes=()"
        if len({own in axes.diagonal for axes, own in results}) > 1:
            return 0, "`diagonal_axes` names the axis of examples of only some outputs"
        return axes.pop() or 0, None
