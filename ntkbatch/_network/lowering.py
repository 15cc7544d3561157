"""Deciding, from shapes alone, which backend computes which part of a network."""

from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._backends import dispatch
from ntkbatch._backends.protocol import Workload
from ntkbatch._core.traits import Traits
from ntkbatch._network.options import BACKEND_NAMES, KernelOptions
from ntkbatch._network.rule import Chain, KernelRule
from ntkbatch._network.state import KernelState, States
from ntkbatch._program import masking, ops, units
from ntkbatch._program.packing import PackedProgram
from ntkbatch._runtime.devices import has_float64


class Fused(NamedTuple):
    """The first layers of a network, which a backend runs as one program."""

    backend: str
    count: int  # type: ignore[assignment]
    output: KernelState
    """The dry state after them."""
    masks: masking.Masks | None


class Lowering(NamedTuple):
    """How one kind of call runs. The layers that are not fused run by their reference rules."""

    traits: Traits
    platform: str
    sources: States
    """The dry state of each input."""
    fused: Fused | None = None


def choose(layer: KernelRule, sources: States, options: KernelOptions, platform: str) -> Lowering:
    """Checks the network by a dry run from `sources`, and chooses how much of it to fuse."""
    if options.dtype == np.float64 and not has_float64(platform):
        raise ValueError(
            f"This kernel would be computed in float64, which a {platform!r} device lacks. Pass "
            '`compute_dtype="float32"`, or put the inputs on a CPU with `jax.device_put`.'
        )
    chain, asked = list(layer._chain("")), options.backend
    outputs, readouts = _dry_run(chain, sources, options.requirements.foreign)
    inputs: list[KernelState] = jax.tree.leaves(sources)
    source, axes = inputs[0], {k.batch_axis for k in inputs}
    layouts = {k.diagonal_spatial for k in jax.tree.leaves(outputs) if k.spatial}
    facts = Traits(
        backend="reference",
        reason="The reference rules were asked for.",
        example_axis=axes.pop() if len(axes) == 1 else None,
        diagonal_spatial=any(layouts),
        compares_sets=source.context.compares_sets or options.requirements.foreign,
        obstacle=source.context.obstacle,
        # Outputs of two layouts have no one mirror image, so the engine must not assume any.
        opaque=options.requirements.opaque or len(layouts) > 1,
    )
    if asked == "reference":
        return Lowering(facts, platform, sources)
    obstacle = _why_not_fused(outputs)
    if obstacle is not None and asked != "auto":
        raise dispatch.refusal(asked, obstacle)
    if not readouts:
        reason = f"The reference rules run, because {obstacle}."
        return Lowering(facts._replace(reason=reason), platform, sources)

    # Nearly all the work lies before the spatial axes go, so a faster backend for that part wins.
    counts = [max(readouts), *[min(readouts)] * (asked == "auto" and bool(source.spatial))]
    heads = {n: _head(readouts[n][1], source, options, platform) for n in dict.fromkeys(counts)}
    choices = {n: dispatch.choose(*heads[n][:2], asked) for n in heads}
    count = min(choices, key=lambda n: BACKEND_NAMES.index(choices[n].backend.name))
    (backend, reason), (program, workload, masks), suffix = choices[count], heads[count], ""
    if count < len(chain):
        step, place = chain[count]
        reason = f"The reference rules run from {step._at(place)} on. Before it: {reason}"
        suffix = "+reference"
    traits = facts._replace(
        backend=backend.name + suffix,
        reason=reason,
        portable_backend=None if backend.portable else dispatch.PORTABLE.name + suffix,
    )
    if source.spatial or not suffix:  # Otherwise the reference rules take most of the time.
        seconds, lanes = backend.speed(program, workload)
        traits = traits._replace(pair_seconds=seconds, lanes=lanes, blocked=True)
    if 0 in source.shape1 + source.shape2:  # No pairs: only shapes are left to compute.
        return Lowering(traits, platform, sources)
    return Lowering(
        traits, platform, sources, Fused(backend.name, count, readouts[count][0], masks)
    )


def _head(
    program: ops.Program, source: KernelState, options: KernelOptions, platform: str
) -> tuple[ops.Program, Workload, masking.Masks | None]:
    """What a backend would be given for the fused layers."""
    masks, channels = None, source.shape1[source.channel_axis]
    if source.is_masked:
        program, masks = masking.with_masks(program, source.spatial)
        channels += len(masks.planes)
    shape = (*source.spatial, channels)
    return program, Workload(shape, options.dtype, platform, options.ntk), masks


def program_of(head: Chain, sources: States, dtype: np.dtype, in_units: bool) -> PackedProgram:
    """The fused layers' program, with their own hyperparameters."""
    states = sources
    for step, place in head:
        states = step._kernel(states, place)
    assert isinstance(states, KernelState) and not isinstance(states.program, str)
    program, spatial = states.program, jax.tree.leaves(sources)[0].spatial
    if states.is_masked:
        program, _ = masking.with_masks(program, spatial)
    program = (units.with_conversions if in_units else units.squared)(program)
    return PackedProgram(program, spatial, dtype)


def _dry_run(
    chain: Chain, states: States, foreign: bool
) -> tuple[States, dict[int, tuple[KernelState, ops.Program]]]:
    """The outputs, and by the number of layers each state and program at which fusing may end."""
    readouts: dict[int, tuple[KernelState, ops.Program]] = {}
    for count, (step, place) in enumerate(chain, 1):
        if foreign and step._requirements().foreign:
            # A rule of the user's cannot run dry, so the rest is checked as it is computed.
            reason = f"{step._at(place)} has no fused form"
            return jax.tree.leaves(states)[0].replace(program=reason), readouts
        states = step._kernel(states, place)
        if isinstance(states, KernelState) and _why_not_fused(states) is None:
            assert not isinstance(states.program, str)
            readouts[count] = states.replace(program=()), states.program
    return states, readouts


def _why_not_fused(states: States) -> str | None:
    if not isinstance(states, KernelState):
        return "the network has several outputs"
    if isinstance(states.program, str):
        return states.program
    if states.spatial:
        return "the output has spatial axes (end the network with Flatten or GlobalAvgPool)"
    if not any(isinstance(op, ops.Affine | ops.Sum) for op in states.program):
        return "the network has no Dense or Conv to fuse"
    if states.is_masked_by_channel:
        return f"the mask after {states.origin} differs by channel (end the network with Dense)"
    return None
