"""Deciding, from shapes alone, which backend computes which part of a network."""

import math
from typing import NamedTuple

import jax
import numpy as np

from ntkbatch._backends import dispatch
from ntkbatch._backends.protocol import Workload
from ntkbatch._core.traits import Traits
from ntkbatch._network.options import BACKEND_NAMES, KernelOptions
from ntkbatch._network.rule import Chain, KernelRule
from ntkbatch._network.state import KernelState, States
from ntkbatch._program import masking, ops, structure, units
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
    flattens: bool
    """Whether the network starts by flattening its input, which is then read as vectors."""
    fused: Fused | None = None


class _DryRun(NamedTuple):
    outputs: States
    readouts: dict[int, tuple[KernelState, ops.Program]]
    """By the number of layers, each state and program at which fusing may end."""
    obstacle: str | None
    """Why the whole network cannot be fused, as a clause."""
    flattens: bool


def choose(layer: KernelRule, sources: States, options: KernelOptions, platform: str) -> Lowering:
    """Checks the network by a dry run from `sources`, and chooses how much of it to fuse."""
    if options.dtype == np.float64 and not has_float64(platform):
        raise ValueError(
            f"This kernel would be computed in float64, which a {platform!r} device lacks. Pass "
            '`compute_dtype="float32"`, or put the inputs on a CPU with `jax.device_put`.'
        )
    chain, asked = list(layer._chain("")), options.backend
    outputs, readouts, obstacle, flattens = _dry_run(chain, sources, options.requirements.foreign)
    inputs: list[KernelState] = jax.tree.leaves(sources)
    source, axes = inputs[0], {k.batch_axis for k in inputs}
    # The dry run ends at a rule of the user's, and cannot tell what the later layers need.
    source.context.needs_means |= options.requirements.foreign and options.requirements.centres
    if source.context.needs_means:  # No backend gives them.
        readouts = {n: each for n, each in readouts.items() if each[0].has_mean_zero}
    layouts = {
        k.diagonal_spatial or options.cuts_diagonal for k in jax.tree.leaves(outputs) if k.spatial
    }
    facts = Traits(
        backend="reference",
        reason="The reference rules were asked for.",
        example_axis=axes.pop() if len(axes) == 1 else None,
        diagonal_spatial=any(layouts),
        compares_sets=source.context.compares_sets or options.requirements.foreign,
        obstacle=source.context.obstacle,
        # Outputs of two layouts have no one mirror image, so the engine must not assume any.
        opaque=options.requirements.opaque or len(layouts) > 1,
        shortcut=(
            '`feature_map` and `predict.fit(..., solver="features")` approximate the kernels of '
            "the common layers in time linear in the number of examples."
        ),
    )
    if asked == "reference":
        return Lowering(facts, platform, sources, flattens)
    if obstacle is not None and asked != "auto":
        raise dispatch.refusal(asked, obstacle)
    if not readouts:
        reason = f"The reference rules run, because {obstacle}."
        return Lowering(facts._replace(reason=reason), platform, sources, flattens)

    spatial, origins = () if flattens else source.spatial, source.context.origins
    # Nearly all the work lies before the spatial axes go, so a faster backend for that part wins.
    counts = [max(readouts), *[min(readouts)] * (asked == "auto" and bool(spatial))]
    heads = {n: _head(readouts[n][1], source, flattens, options, platform) for n in counts}
    choices = {n: dispatch.choose(*heads[n][:2], asked, origins) for n in heads}
    count = min(choices, key=lambda n: BACKEND_NAMES.index(choices[n].backend.name))
    (backend, reason, _), (program, workload, masks), suffix = choices[count], heads[count], ""
    if count < len(chain):
        step, place = chain[count]
        cause = f", because {obstacle}."
        if count < max(readouts):
            cause = ". " + " ".join(choices[max(readouts)].declined)
        reason = f"The reference rules run from {step._at(place)} on{cause} Before it: {reason}"
        suffix = "+reference"
    traits = facts._replace(
        backend=backend.name + suffix,
        reason=reason,
        portable_backend=None if backend.portable else dispatch.PORTABLE.name + suffix,
        backward_cost=backend.backward.cost if backend.backward else None,
    )
    if spatial or not suffix:  # Otherwise the reference rules take most of the time.
        seconds, lanes = backend.speed(program, workload)
        traits = traits._replace(pair_seconds=seconds, lanes=lanes, blocked=True)
    if 0 in source.shape1 + source.shape2:  # No pairs: only shapes are left to compute.
        return Lowering(traits, platform, sources, flattens)
    fused = Fused(backend.name, count, readouts[count][0], masks)
    return Lowering(traits, platform, sources, flattens, fused)


def _head(
    program: ops.Program, source: KernelState, flattens: bool, options: KernelOptions, platform: str
) -> tuple[ops.Program, Workload, masking.Masks | None]:
    """What a backend would be given for the fused layers."""
    masks, channels = None, source.shape1[source.channel_axis]
    if source.is_masked:
        program, masks = masking.with_masks(program, source.spatial)
        channels += len(masks.planes)
    shape = (*source.spatial, channels)
    shape = (math.prod(shape),) if flattens else shape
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


def _dry_run(chain: Chain, states: States, foreign: bool) -> _DryRun:
    readouts: dict[int, tuple[KernelState, ops.Program]] = {}
    last, flattens = "the input", False  # The last layer that had a single input.
    for count, (step, place) in enumerate(chain, 1):
        if foreign and step._requirements().foreign:
            # A rule of the user's cannot run dry, so the rest is checked as it is computed.
            reason = f"{step._at(place)} has no fused form"
            return _DryRun(jax.tree.leaves(states)[0], readouts, reason, flattens)
        before, states = states, step._kernel(states, place)
        last = step._at(place) if isinstance(before, KernelState) else last
        if isinstance(states, KernelState) and not isinstance(states.program, str):
            # A layer before Flatten would apply a mask to each position.
            if not states.is_masked or (count == 1 and not step._parts()):
                flattens = flattens or _flattens(before, states)
            if _why_not_fused(states, last) is None:
                readouts[count] = states.replace(program=()), states.program
    return _DryRun(states, readouts, _why_not_fused(states, last), flattens)


def _flattens(before: States, k: KernelState) -> bool:
    """Whether the step from `before` to `k` flattens what is still linear in the input."""
    if not isinstance(before, KernelState) or not before.spatial or k.spatial:
        return False
    return not isinstance(k.program, str) and structure.flattens_first(k.program)


def _why_not_fused(states: States, who: str) -> str | None:
    for k in jax.tree.leaves(states):
        if isinstance(k.program, str):
            return k.program
    if not isinstance(states, KernelState):
        return f"{who} leads to several outputs"
    if states.spatial:
        return f"{who} leaves spatial axes (end the network with Flatten or GlobalAvgPool)"
    if not any(isinstance(op, ops.Affine | ops.Sum) for op in states.program):
        return "the network has no Dense or Conv to fuse"
    if states.is_masked_by_channel:
        return f"the mask after {states.origin} differs by channel (end the network with Dense)"
    return None
