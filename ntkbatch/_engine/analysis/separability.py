"""Reads from its jaxpr whether an entry of a user's kernel depends on its two examples alone."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from ntkbatch._core import symbolic
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.analysis.layout import NotTileable
from ntkbatch._engine.jobs.job import Tile
from ntkbatch._jaxpr import comparison, equations, independence
from ntkbatch._jaxpr.independence import Coupled, Fact, Random, Unproven

# With one set for both, `all(x1 == x2)` cannot be told from a test of the examples' values.
_COMPARISONS = frozenset({"reduce_and", "reduce_or"})
# One side is traced at its true length, beside at most this many of the other, since a function
# may build an array for all pairs in NumPy.
_LONGEST = 1024

Mode = tuple[Tile, bool]
"""A tile, and whether the function is given one set."""


class Reading(NamedTuple):
    """What the jaxpr shows, short of a coupling."""

    proven: bool = False
    """Whether tiles are right for any data."""
    one_set_differs: bool = True
    """Whether the function may do more for one set than for two equal ones: add noise, say."""
    centres: bool = False
    """Whether it subtracts a mean over the examples, which only their values can show to cancel."""
    uses_count: bool = False
    """Whether the only doubt is that the jaxpr changes with the number of examples."""
    modes: tuple[Mode, ...] = ()
    """Other calls than the plainest that take another way through the function."""


def read(shapes: CallShapes) -> Reading:
    """Raises `NotTileable` if the jaxpr combines examples."""
    trace = functools.cache(shapes.trace)
    try:
        return _read(shapes, trace)
    except (Coupled, Random) as error:
        raise NotTileable(str(error)) from None
    except _Untraced:
        return Reading()


class _Untraced(Exception):
    """The function refuses a size."""


def _read(shapes: CallShapes, trace: Callable[[Tile, bool], ClosedJaxpr]) -> Reading:
    def traced(tile: Tile, one_set: bool) -> ClosedJaxpr:
        try:
            return trace(tile, one_set)
        except Exception:
            raise _Untraced from None

    plain = shapes.zipped and shapes.has_one_set
    p, q = _unlikely_sizes(traced((1, 1), plain))
    modes = [((p, q), plain), ((q, q), plain)]
    if shapes.has_one_set and not plain:
        twins = _twin_names(shapes)
        one, two = (comparison.digest(traced((q, q), flag), twins) for flag in (True, False))
        modes += [((q, q), True)] * (one != two)
    doubts, centres = [], False
    for tile, one_set in modes:
        facts = _facts(shapes, traced(tile, one_set), tile)
        centres |= any(independence.MEAN in fact.mixed_by for fact in facts)
        compares = _COMPARISONS if tile[0] == tile[1] else frozenset()
        try:
            independence.require(facts, compares | {independence.MEAN})
        except (Coupled, Random):
            raise
        except Unproven:
            doubts.append(tile)
        specs = shapes.layout.ports.values()
        if not all(f.follows_only(spec.axes) for f, spec in zip(facts, specs, strict=True)):
            doubts.append(tile)
    tiles = [(q, q), (1, 1), (2, 4)]
    if not doubts and not symbolic.any_in(shapes.sizes):  # A loop in Python would take too long.
        n1, n2 = shapes.sizes
        tiles += {(n1, min(n2, _LONGEST)), (n1 if shapes.zipped else min(n1, _LONGEST), n2)}
    usual = comparison.outline(traced((p, q), plain))
    others = [(t, plain) for t in tiles if comparison.outline(traced(t, plain)) != usual]
    differs = len(modes) > 2
    return Reading(
        proven=not (doubts or others or differs),
        one_set_differs=differs,
        centres=centres,
        uses_count=bool(others) and not doubts,
        modes=tuple(others),
    )


def _facts(shapes: CallShapes, closed: ClosedJaxpr, tile: Tile) -> list[Fact]:
    counts = tile[:1] if shapes.zipped else tile
    operands = [Fact.following(spec.axes) for spec in shapes.inputs]
    return independence.Reader(counts, by_size=True).follow(closed.jaxpr, operands)


def _twin_names(shapes: CallShapes) -> list[int]:
    """Names for the operands, by which those of x2 are those of x1."""
    form, names = shapes.form, list(range(len(shapes.inputs)))
    if not form.from_kernel:
        for i, j in zip(*form.sets(names), strict=True):
            names[j] = i
    return names


def _unlikely_sizes(closed: ClosedJaxpr) -> tuple[int, int]:
    """Two small primes that divide the length of no axis in the jaxpr for one pair."""
    lengths = equations.lengths(closed.jaxpr) - {0}
    primes = (n for n in itertools.count(11) if all(n % k for k in range(2, n)))
    unlikely = (n for n in primes if all(length % n for length in lengths))
    return next(unlikely), next(unlikely)
