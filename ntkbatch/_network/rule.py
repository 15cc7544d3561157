"""A layer at infinite width: all that checking, lowering and evaluating a network ask of it."""

import math
import weakref
from collections.abc import Iterator

import jax

from ntkbatch._core.node import Node
from ntkbatch._network.requirements import Bool, Requirements
from ntkbatch._network.state import KernelState, ScaledStates, States

Chain = list[tuple["KernelRule", str]]
"""Layers that run one after another, with their places."""


class KernelRule(Node):
    """A `place`, such as "serial[2].parallel[0]", says in errors where a layer stands."""

    _opaque = False
    """Whether it calls a function of the user's."""
    _forgets_scale = False
    """Whether an ordinary output may come from an extreme input."""

    def _kernel(self, states: States, place: str) -> States:
        """The output's states, from the input's. Raises if they don't suit."""
        raise NotImplementedError

    def _requirements(self) -> Requirements:
        return Requirements(opaque=self._opaque)

    def _nesting(self, later: int | None) -> int | None:
        """How deep in lists its input lies, if the next layer's is `later` deep. None: unknown."""
        return None

    def _chain(self, place: str) -> Iterator[tuple["KernelRule", str]]:
        yield self, place

    @property
    def _passes(self) -> int:
        """How many times in a row it applies the same layers."""
        return 1

    def _with_passes(self, count: int) -> "KernelRule":
        """The same with another number of passes, which is at most its own."""
        return self

    def _gains(self) -> Iterator[float]:
        """log2 of each factor by which it scales a variance, roughly. No hyperparameter is traced.

        A coefficient that is not such a factor, as a bias is not, counts up and then down.
        """
        for part in self._parts():
            yield from part._gains()

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        """`_kernel`, where a kernel might overflow. By default the layer is given true values."""
        states = self._kernel(jax.tree.map(lambda item: item.in_unit(0), items), place)
        return jax.tree.map(jax.tree.leaves(items)[0].holding, states)

    def _parts(self) -> tuple["KernelRule", ...]:
        """The layers that it is made of."""
        return ()

    def _check_layout(self, k: KernelState, who: str) -> None:
        k.require_no_flaw(who)
        needs = self._requirements()
        for name in ("batch_axis", "channel_axis"):
            wanted, found = getattr(needs, name), getattr(k, name)
            if wanted is not None and wanted % len(k.shape1) != found:
                raise ValueError(
                    f"{who} has {name}={wanted}, but its input, of shape {k.shape1}, has "
                    f"{name}={found}. Give it the `{name}` (or `dimension_numbers`) that the "
                    "layers before it produce."
                )
        if needs.diagonal is not None and k.diagonal_spatial and k.spatial:
            enough = Bool.MAYBE if k.uncorrelated else Bool.YES
            if needs.diagonal.input < enough:
                raise ValueError(
                    f"{who} needs the covariance of every pair of positions, but its input has "
                    "diagonal_spatial=True. Compute the input with `diagonal_spatial=False`."
                )
        if needs.full_batch and k.diagonal_batch:
            raise ValueError(
                f"{who} needs the covariance of every pair of examples, but its input has "
                "diagonal_batch=True. Compute the input with `diagonal_batch=False`."
            )

    def _at(self, place: str) -> str:
        return f"{self._name} at {place}" if place else self._name

    @property
    def _name(self) -> str:
        return type(self).__name__


_requirements: weakref.WeakKeyDictionary[KernelRule, Requirements] = weakref.WeakKeyDictionary()


def requirements_of(layer: KernelRule) -> Requirements:
    """`layer._requirements()`, which walks the whole network, found once."""
    if layer not in _requirements:
        _requirements[layer] = layer._requirements()
    return _requirements[layer]


def log_variance(root: object) -> float:
    """log2 of the square of a known hyperparameter, or 0 if it is 0 or absent."""
    return 2 * math.log2(abs(root)) if isinstance(root, float) and root else 0.0
