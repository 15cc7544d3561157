"""Several networks with a common start, as one rule whose kernels have an axis of networks."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp

from ntkbatch._network.lowering import Lowering
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.rule import Chain, KernelRule, requirements_of
from ntkbatch._network.state import KernelState, ScaledStates, States
from ntkbatch._program import ops

T = TypeVar("T")
Layers = tuple[KernelRule, ...]


class Readouts(KernelRule):
    """Network i is the trunk's pieces up to the i-th, and then `tails[i]`.

    Its output holds the NNGP and the NTK of each along a leading axis, and no other matrix.
    """

    _children = ("trunk", "tails")
    trunk: tuple[Layers, ...]
    tails: tuple[Layers, ...]
    """The last is empty: the whole trunk is the last network."""
    needs: Requirements
    nesting: int | None

    def __init__(self, trunk: list[Layers], tails: list[Layers], last: KernelRule) -> None:
        """The networks must all read their input as `last` does."""
        self._set(trunk=tuple(trunk), tails=tuple(tails))
        opaque = any(layer._requirements().opaque for tail in tails for layer in tail)
        needs = requirements_of(last)
        self._set(needs=needs._replace(opaque=needs.opaque or opaque), nesting=last._nesting(None))

    def is_as_fast(self, how: Lowering, last: Lowering) -> bool:
        """Whether its trunk runs as that of the last network would alone."""
        if how.traits.backend != last.traits.backend or how.traits.obstacle:
            return False
        start = len(self.trunk[0])
        fused, alone = (each.fused.count if each.fused else 0 for each in (how, last))
        return fused > start or alone < start

    def _chain(self, place: str) -> Iterator[tuple[KernelRule, str]]:
        yield from _placed(self.trunk[0], "start")
        yield self._replace(trunk=((), *self.trunk[1:])), place

    def _kernel(self, states: States, place: str) -> KernelState:
        forks, outputs = self._run(states, lambda layer, k, at: layer._kernel(k, at))
        joined = _stacked(outputs)
        return joined.replace(program=_program(forks, outputs)) if joined.is_dry else joined

    def _kernel_in_units(self, items: ScaledStates, place: str) -> ScaledStates:
        _, outputs = self._run(items, lambda layer, k, at: layer._kernel_in_units(k, at))
        states = jax.tree.map(lambda item: item.in_unit(0), outputs)
        return jax.tree.leaves(outputs)[0].holding(_stacked(states))

    def _run(self, state: T, apply: Callable[[KernelRule, T, str], T]) -> tuple[list[T], list[T]]:
        """For each network, the last state that it has in common with the trunk, and its output."""
        forks, outputs = [], []
        for index, (piece, tail) in enumerate(zip(self.trunk, self.tails, strict=True)):
            for layer, at in _placed(piece, f"trunk[{index}]"):
                state = apply(layer, state, at)
            output = state
            for layer, at in _placed(tail, f"tail[{index}]"):
                output = apply(layer, output, at)
            forks.append(state)
            outputs.append(output)
        return forks, outputs

    def _requirements(self) -> Requirements:
        return self.needs

    def _nesting(self, later: int | None) -> int | None:
        return self.nesting

    def _parts(self) -> Layers:
        return tuple(layer for layers in (*self.trunk, *self.tails) for layer in layers)

    def _gains(self) -> Iterator[float]:
        for piece, tail in zip(self.trunk, self.tails, strict=True):
            yield from (gain for layer in piece for gain in layer._gains())
            aside = [gain for layer in tail for gain in layer._gains()]
            yield from (*aside, -sum(aside))

    @property
    def _name(self) -> str:
        return "the first readout"


def _placed(layers: Layers, place: str) -> Chain:
    return [(layer, f"{place}[{index}]") for index, layer in enumerate(layers)]


def _single(states: list[States]) -> list[KernelState]:
    single = [k for k in states if isinstance(k, KernelState)]
    if len(single) < len(states):
        raise ValueError("Networks share their start only where each has one output.")
    return single


def _stacked(outputs: list[States]) -> KernelState:
    states = _single(outputs)
    forms = {
        (k.spatial, k.is_square, k.batch_axis is None, k.diagonal_spatial and bool(k.spatial))
        for k in states
    }
    if len(forms) > 1 or not states[0].is_square or states[0].batch_axis is None:
        raise ValueError("Networks share their start only if their kernels have one shape.")
    if states[-1].is_dry:
        return states[-1]
    states = [k.pinned() for k in states]
    nngp, ntk = jnp.stack([k.nngp for k in states]), None
    if states[-1].ntk is not None:
        ntk = jnp.stack([jnp.broadcast_to(k.ntk, k.nngp.shape) for k in states])
    return states[-1].replace(nngp=nngp, ntk=ntk, cov1=None, cov2=None)


def _program(forks: list[States], outputs: list[States]) -> ops.Program | str:
    """The trunk's operations, with a `Readout` wherever a network leaves them."""
    program: list[ops.Op] = []
    done = 0
    for fork, output in zip(_single(forks), _single(outputs), strict=True):
        if isinstance(output.program, str):
            return output.program
        program += [*output.program[done : len(fork.program)]]
        done = len(fork.program)
        program.append(ops.Readout(output.program[done:]))
    return tuple(program[:-1])
