"""Reads from a jaxpr on which examples each entry of its results depends.

A network has one set of examples, and a kernel function two. Each is known by its index.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from ntkbatch._core import compat
from ntkbatch._core.types import Shape
from ntkbatch._jaxpr import equations, links

SEALED = "ntkbatch_"
"""Starts the name of a `jit` that is not to be read. An empirical NTK sums over the whole batch in
ways that only pick one example's Jacobian."""
MEAN = "mean"
"""Stands for a sum over the examples that is only subtracted, and so may cancel in a distance."""
_RANDOM = "random"
_CALLS = equations.CALLS | equations.CUSTOM_CALLS
_KEEPING_A_MEAN = links.REARRANGING | {"convert_element_type", "div"}


class Unproven(Exception):
    """The examples may or may not be independent."""


class Coupled(Unproven):
    """An output depends on other examples."""


class Random(Unproven):
    """An example meets random numbers that depend on its place in the batch."""


class Fact(NamedTuple):
    """What is known of one array."""

    axes: frozenset[tuple[int, int]] = frozenset()
    """Each (axis, set) such that slice i depends on example i of the set, and on no other."""
    uniform: frozenset[int] = frozenset()
    """Axes along which all its slices are equal."""
    random: bool = False
    doubt: str | None = None
    """Why it may depend on the examples in other ways than `axes` says."""
    mixed_by: frozenset[str] = frozenset()
    """The primitives by which it does."""
    is_mean: bool = False

    @classmethod
    def following(cls, axes: Sequence[int | None]) -> "Fact":
        """Of an array with these axes of examples, one for each set."""
        return cls(frozenset((axis, own) for own, axis in enumerate(axes) if axis is not None))

    def follows_only(self, axes: Sequence[int | None]) -> bool:
        """Whether an entry depends on nothing but its examples on these axes, one for each set."""
        allowed = Fact.following(axes).axes
        return self.axes <= allowed and all(a in self.uniform for a, _ in allowed - self.axes)


def require(facts: Sequence[Fact], excused: frozenset[str] = frozenset()) -> None:
    """Raises the gravest `Unproven` that holds. Mixing by `excused` primitives is only a doubt."""
    merged = _merged(facts)
    if names := merged.mixed_by - excused - {_RANDOM}:
        raise Coupled(
            f"its examples are coupled: `{min(names)}` combines them, as batch statistics do"
        )
    if _RANDOM in merged.mixed_by:
        raise Random(
            "its examples are coupled: it draws random numbers for each place in the batch, as "
            "Dropout does"
        )
    if merged.doubt or merged.mixed_by:
        raise Unproven(merged.doubt or f"`{min(merged.mixed_by)}` combines the examples")


@dataclasses.dataclass(frozen=True)
class Reader:
    counts: tuple[int, ...]
    """The number of examples in each set."""
    by_size: bool = False
    """Whether those divide no other size, so that axes of examples can be found again once lost."""

    def follow(self, jaxpr: Jaxpr, operands: Sequence[Fact]) -> list[Fact]:
        """The facts of a jaxpr's results, from those of its arguments."""
        consts = [Fact()] * len(jaxpr.constvars)
        return equations.interpret(jaxpr, consts, operands, self._equation, lambda _: Fact())

    def _equation(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        pairs = zip(self._results(eqn, facts), equations.shapes_of(eqn.outvars), strict=True)
        return [
            fact._replace(axes=fact.axes | self._by_size(shape, fact))
            if fact.doubt and self.by_size
            else fact
            for fact, shape in pairs
        ]

    def _by_size(self, shape: Shape, fact: Fact) -> set[tuple[int, int]]:
        lost = set(range(len(shape))) - {axis for axis, _ in fact.axes}
        return {
            (a, own) for own in range(len(self.counts)) for a in lost if self._fits(shape[a], own)
        }

    def _fits(self, size: int, own: int) -> bool:
        return size != 0 and size % self.counts[own] == 0

    def _results(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS and not str(params.get("name")).startswith(SEALED):
            return self.follow(equations.inner_jaxpr(params)[0], facts)
        if name == "scan" and len(equations.inner_jaxpr(params)[0].outvars) == len(eqn.outvars):
            return self._scan(params, facts)
        if name == "while":
            start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = self._repeat(params["body_jaxpr"].jaxpr, facts[start:end], facts[end:], [])
            doubt = _doubt_of(facts, "a `while` loop may run longer for some examples than others")
            return [fact._replace(doubt=doubt) for fact in carry]
        if name == "cond":
            branches = [self.follow(branch.jaxpr, facts[1:]) for branch in params["branches"]]
            return [
                _merged([either, facts[0]])._replace(axes=either.axes, uniform=either.uniform)
                for either in map(_either, *branches)
            ]
        return [self._primitive(eqn, facts)] * len(eqn.outvars) if eqn.outvars else []

    def _primitive(self, eqn: JaxprEqn, facts: list[Fact]) -> Fact:
        name, shapes = eqn.primitive.name, equations.shapes_of(eqn.invars)
        result = equations.shapes_of(eqn.outvars)[0]
        is_mean = name in _KEEPING_A_MEAN and facts[0].is_mean and not _doubt_of(facts[1:], name)
        if name == "sub" and facts[1].is_mean:
            facts = [facts[0], facts[1]._replace(mixed_by=frozenset({MEAN}))]
        merged = _merged(facts)
        doubt, mixed_by = merged.doubt, set(merged.mixed_by)
        axes: set[tuple[int, int]] = set()
        uniform: set[int] = set()
        for own, count in enumerate(self.counts):
            lost = {(i, a) for i, fact in enumerate(facts) for a, s in fact.axes if s == own}
            carriers = set(lost)
            for axis, link in links.links(name, eqn.params, shapes, result, count).items():
                linked = {(i, a) for i, a in enumerate(link) if a is not None}
                uneven = {(i, a) for i, a in linked - carriers if a not in facts[i].uniform}
                if linked & carriers:
                    axes.add((axis, own))
                    lost -= linked
                    if any(facts[i].random and not _doubt_of([facts[i]], name) for i, _ in uneven):
                        mixed_by.add(_RANDOM)
                    elif uneven:
                        doubt = doubt or f"`{name}` treats examples by their place in the set"
                elif not uneven:
                    uniform.add(axis)
            # A product with a constant may pick examples, as `jax.jacobian` does with unit vectors.
            picks = (
                self.by_size
                and name == "dot_general"
                and any(
                    self._fits(size, own) and (a, own) not in axes for a, size in enumerate(result)
                )
            )
            if (
                lost
                and name in links.MIXING
                and not (picks or self._may_select(facts, lost, own, result))
            ):
                is_mean = name == "reduce_sum" and not merged.mixed_by
                mixed_by.add(name)
            elif lost:
                doubt = doubt or f"`{name}` may move entries between examples"
        random = merged.random or name.startswith(("random_", "rng_", "threefry"))
        even = frozenset(uniform - {axis for axis, _ in axes})
        return Fact(frozenset(axes), even, random, doubt, frozenset(mixed_by), is_mean)

    def _may_select(
        self, facts: Sequence[Fact], lost: set[tuple[int, int]], own: int, result: Shape
    ) -> bool:
        """Whether a sum over examples may only pick a diagonal, or ask if x1 equals x2."""
        compares = any(a == axis and s != own for i, axis in lost for a, s in facts[i].axes)
        masked = any(fact.doubt for fact in facts)
        return compares or (masked and any(self._fits(size, own) for size in result))

    def _scan(self, params: equations.Params, facts: list[Fact]) -> list[Fact]:
        def shifted(fact: Fact, by: int) -> Fact:
            axes = frozenset((axis + by, own) for axis, own in fact.axes if axis + by >= 0)
            uniform = frozenset(axis + by for axis in fact.uniform if axis + by >= 0)
            doubt = "a loop runs over the examples" if len(axes) < len(fact.axes) else fact.doubt
            return fact._replace(axes=axes, uniform=uniform, doubt=doubt)

        start, carried = compat.scan_counts(params)
        end, body = start + carried, equations.inner_jaxpr(params)[0]
        steps = [shifted(fact, -1) for fact in facts[end:]]
        results = self._repeat(body, facts[:start], facts[start:end], steps)
        return [*results[:carried], *(shifted(fact, 1) for fact in results[carried:])]

    def _repeat(
        self, body: Jaxpr, consts: list[Fact], carry: list[Fact], steps: list[Fact]
    ) -> list[Fact]:
        """What holds of a loop's results after any number of steps."""
        while True:
            results = self.follow(body, [*consts, *carry, *steps])
            merged = list(map(_either, carry, results))
            if merged == carry:
                return [*carry, *results[len(carry) :]]
            carry = merged


def _doubt_of(facts: Sequence[Fact], reason: str) -> str | None:
    """`reason`, if any of the arrays depends on examples."""
    return reason if any(fact.axes or fact.doubt or fact.mixed_by for fact in facts) else None


def _merged(facts: Sequence[Fact]) -> Fact:
    """What any result of these arrays inherits, wherever their axes go."""
    return Fact(
        random=any(fact.random for fact in facts),
        doubt=next((fact.doubt for fact in facts if fact.doubt), None),
        mixed_by=frozenset().union(*(fact.mixed_by for fact in facts)),
    )


def _either(*facts: Fact) -> Fact:
    """What holds of an array that may be any of these."""
    merged, axes = _merged(facts), frozenset().union(*(fact.axes for fact in facts))
    if not all(a in fact.uniform for fact in facts for a, _ in axes - fact.axes):
        doubt = "a loop or a branch treats examples by their place in the set"
        merged = merged._replace(doubt=merged.doubt or doubt)
    uniform = functools.reduce(frozenset.intersection, (fact.uniform for fact in facts))
    return merged._replace(axes=axes, uniform=uniform)
