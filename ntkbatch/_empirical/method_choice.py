"""Chooses a method and how finely to split it, from the cost of each one's traced program."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from ntkbatch._empirical.methods import NtkImplementation, Recipe
from ntkbatch._engine.planning.estimate import Cost
from ntkbatch._engine.planning.timing import Machine
from ntkbatch._runtime.memory import format_bytes

_NAMES = {
    NtkImplementation.STRUCTURED_DERIVATIVES: "structured derivatives",
    NtkImplementation.JACOBIAN_CONTRACTION: "Jacobian contraction",
    NtkImplementation.NTK_VECTOR_PRODUCTS: "NTK-vector products",
}
# Several intermediate arrays may be alive at once, and one beyond this size is no faster.
_ARRAYS_AT_ONCE, _LARGEST_ARRAY = 8, 2**28
# Each group of parameters has a backward pass of its own to compile.
_GROUPS = 8
# Counts are rough, and the other methods lose ground as tiles grow. They must win by this factor.
_MARGIN = 2

Tile = tuple[int, ...]
"""The numbers of examples of x1 and x2, or nothing if the sets cannot be cut."""


class Trial(NamedTuple):
    recipe: Recipe
    tile: Tile
    scratch: float
    seconds: float

    @property
    def pair_seconds(self) -> float:
        return self.seconds / max(math.prod(self.tile), 1)


def unsplit(method: NtkImplementation, room: int) -> Recipe:
    return Recipe(method, min(room // _ARRAYS_AT_ONCE, _LARGEST_ARRAY))


class Chooser(NamedTuple):
    measure: Callable[[Recipe, Tile], Cost]
    entries: Callable[[NtkImplementation], tuple[int, int]]
    """How many entries of an output a method differentiates, and how many of them are free."""
    weights: Sequence[Array]
    room: int
    machine: Machine

    def trials(self, asked: NtkImplementation, tile: Tile) -> list[Trial]:
        """Each method that may run, split until it fits if it can. The best comes first."""
        trials: list[Trial] = []
        for method in _NAMES if asked == NtkImplementation.AUTO else (asked,):
            rival = min((_rank(t) for t in trials if t.scratch <= self.room), default=math.inf)
            try:
                trials.append(self._fitted(method, tile, rival))
            except Exception:
                # It alone transposes the backward pass, which may be nonlinear, as in clipping.
                if not trials or method != NtkImplementation.NTK_VECTOR_PRODUCTS:
                    raise
        allowed = max(self.room, 1.5 * min(t.scratch for t in trials))
        return sorted(trials, key=lambda t: (t.scratch > allowed, _rank(t)))

    def _trial(self, recipe: Recipe, tile: Tile) -> Trial:
        cost, machine = self.measure(recipe, tile), self.machine
        seconds = cost.flops / machine.flops + cost.elements / machine.elements
        return Trial(recipe, tile, cost.scratch, seconds + cost.launches / machine.launches)

    def _fitted(self, method: NtkImplementation, tile: Tile, rival: float) -> Trial:
        """Takes the splits that repeat least work first, and stops if a rival is already faster."""
        trial = self._trial(unsplit(method, self.room), tile)
        count, free = self.entries(method)
        while trial.scratch > self.room and _rank(trial) < rival:
            recipe, tile, share = trial.recipe, trial.tile, min(self.room / trial.scratch, 0.5)
            if count <= free and max(tile, default=1) > 1:
                trial = self._trial(recipe, tuple(max(int(share * side), 1) for side in tile))
            elif count > 1:
                count = max(int(share * count), free if count > free else 1)
                trial = self._trial(recipe._replace(outputs=count), tile)
            elif len(groups := _groups(self.weights)) > 1:
                split = self._trial(recipe._replace(groups=groups), tile)
                return split if split.scratch < 0.8 * trial.scratch else trial
            else:
                break
        return trial


def _rank(trial: Trial) -> float:
    structured = trial.recipe.method == NtkImplementation.STRUCTURED_DERIVATIVES
    return trial.pair_seconds * (1 if structured else _MARGIN)


def _groups(weights: Sequence[Array]) -> tuple[tuple[int, ...], ...]:
    """Runs of parameters of about equal size."""
    sizes = [math.prod(weight.shape) for weight in weights]
    most = max([*sizes, sum(sizes) / _GROUPS])
    groups: list[tuple[int, ...]] = []
    for index, size in enumerate(sizes):
        if groups and size + sum(sizes[i] for i in groups[-1]) <= 1.1 * most:
            groups[-1] += (index,)
        else:
            groups.append((index,))
    return tuple(groups)


def explain(trials: Sequence[Trial]) -> str:
    """Which method runs and why, for the plan."""
    best = trials[0]
    text = f"The NTK is computed by {_NAMES[best.recipe.method]}"
    if math.isnan(best.seconds):
        return f"{text}, with no costs to compare, since sizes are symbolic."
    if len(trials) == 1:
        text += " (as asked)"
    elif any(t.pair_seconds < best.pair_seconds for t in trials):
        text += " (no other both fits and is clearly faster)"
    else:
        text += " (the fastest)"
    if best.recipe.outputs:
        text += f", over outputs {best.recipe.outputs} at a time"
    if best.recipe.groups:
        text += f", over parameters in {len(best.recipe.groups)} groups"
    return f"{text}. Counted in the traced programs: {'; '.join(map(_costs, trials))}."


def _costs(trial: Trial) -> str:
    rounded = float(f"{1e3 * trial.seconds:.2g}")
    size = " x ".join(map(str, trial.tile)) or "all"
    return (
        f"{_NAMES[trial.recipe.method]} {rounded:g} ms and {format_bytes(trial.scratch)} for {size}"
    )
