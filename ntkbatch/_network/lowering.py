"""Deciding, from shapes alone, which backend computes which part of a network."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ntkbatch._backends import dispatch
from ntkbatch._backends.protocol import Workload
from ntkbatch._core.traits import Traits
from ntkbatch._network import inputs
from ntkbatch._network.state import KernelState
from ntkbatch._program import ops, structure, units

if TYPE_CHECKING:
    from ntkbatch._network.layer import Layer

BACKENDS = ("auto", *dispatch.BACKENDS, "reference")


class Lowering(NamedTuple):
    """The first `fused` layers of the chain run on `traits.backend`, the rest layer by layer."""

    traits: Traits
    platform: str
    sources: Any
    """The dry state of each input."""
    fused: int = 0
    handover: Any = None
    """The dry state after the fused layers."""
    backend: str = "reference"
    eager: bool = False
    """Whether to run it as Python: a user's kernel rule may not be traceable, or not be pure."""


def find(
    layer: "Layer", sources: Any, dtype: Any, backend: str, platform: str, ntk: bool
) -> Lowering:
    """Checks the network on the dry states `sources`, and chooses its route."""
    chain = list(layer._chain(""))
    states, readouts = sources, []
    needs = layer._requirements()
    for count, (step, place) in enumerate(chain, 1):
        if needs.foreign and step._requirements().foreign:
            # A rule of the user's cannot run dry, so the rest is checked as it is computed.
            states = inputs.leaves(states)[0].replace(
                program=f"{step._at(place)} has no fused form"
            )
            break
        states = step._kernel(states, place)
        if _why_not_fused(states) is None:
            readouts.append((count, states))

    source = inputs.leaves(sources)[0]
    axes = {k.batch_axis for k in inputs.leaves(sources)}
    facts = Traits(
        backend="reference",
        reason="The reference rules were asked for.",
        example_axis=axes.pop() if len(axes) == 1 else None,
        diagonal_spatial=any(k.diagonal_spatial for k in inputs.leaves(states) if k.spatial),
        compares_sets=source.context.compares_sets or needs.foreign,
        obstacle=source.context.obstacle,
        opaque=needs.opaque,
    )
    if backend == "reference":
        return Lowering(facts, platform, sources)
    obstacle = _why_not_fused(states)
    if obstacle is not None and backend != "auto":
        raise dispatch.refusal(backend, obstacle)
    if not readouts:
        reason = f"The reference rules run, because {obstacle}."
        return Lowering(facts._replace(reason=reason), platform, sources)

    workload = Workload((*source.spatial, source.shape1[source.channel_axis]), dtype, platform, ntk)

    def through(count: int, k: Any) -> Lowering:
        chosen, reason = dispatch.choose(k.program, workload, backend)
        whole = count == len(chain)
        suffix = "" if whole else "+reference"
        if not whole:
            step, place = chain[count]
            reason = f"The reference rules run from {step._at(place)} on. Before it: {reason}"
        traits = facts._replace(
            backend=chosen.name + suffix,
            reason=reason,
            portable_backend=None if chosen.portable else dispatch.PORTABLE.name + suffix,
        )
        if whole or source.spatial:
            traits = traits._replace(**chosen.speed(k.program, workload)._asdict(), blocked=True)
        if 0 in source.shape1 + source.shape2:
            return Lowering(traits, platform, sources)  # No pairs: only shapes are left to compute.
        return Lowering(traits, platform, sources, count, k.replace(program=()), chosen.name)

    # Nearly all the work lies before the spatial axes go, so a faster backend for that part wins.
    candidates = [readouts[-1]]
    if backend == "auto" and source.spatial and len(readouts) > 1:
        candidates.append(readouts[0])
    routes = [through(*candidate) for candidate in candidates]
    return min(routes, key=lambda route: BACKENDS.index(route.backend))


def lower(steps: list[tuple["Layer", str]], sources: Any, dtype: Any, tame: bool) -> ops.Program:
    """The program of the fused layers, with the coefficients of repeated layers stacked.

    It is made outside the compiled call, whose size then doesn't grow with the depth.
    """
    states = sources
    for step, place in steps:
        states = step._kernel(states, place)
    program = units.squared(states.program) if tame else states.program
    return structure.fold(program, inputs.leaves(sources)[0].spatial, dtype)


def _why_not_fused(states: Any) -> str | None:
    if not isinstance(states, KernelState):
        return "the network has several outputs"
    if isinstance(states.program, str):
        return states.program
    if states.spatial:
        return "the output has spatial axes (end the network with Flatten or GlobalAvgPool)"
    if not any(isinstance(op, ops.Affine | ops.Sum) for op in states.program):
        return "the network has no Dense or Conv to fuse"
    return None
