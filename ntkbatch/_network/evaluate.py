"""The traced computation behind a kernel function: the fused part, then the reference rules."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._backends import dispatch
from ntkbatch._core import sameness
from ntkbatch._core.hints import at_run_time
from ntkbatch._core.kernel import MATRICES, Kernel
from ntkbatch._jaxpr import staleness
from ntkbatch._network import input_state, masks
from ntkbatch._network.inputs import Examples
from ntkbatch._network.lowering import Fused, Lowering
from ntkbatch._network.options import KernelOptions
from ntkbatch._network.rule import Chain
from ntkbatch._network.state import Context, KernelState, Scaled, States
from ntkbatch._network.static_function import StaticFunction
from ntkbatch._program import masking, ops, structure, units

# For a call that is not compiled as a whole.
_COMPILED_ALONE = (
    jax.jit(dispatch.kernels, static_argnames=("backend", "platform", "ntk")),
    jax.jit(dispatch.variances, static_argnames=("backend", "platform")),
)


def evaluate(
    program: ops.Program,
    rest: Chain,
    x1: Examples,
    x2: Examples | None,
    lowering: Lowering,
    options: KernelOptions,
    in_units: bool,
) -> Examples:
    """The `Kernel` of each output. Arrays that the options don't ask for are None."""
    dtype, keywords, fused = options.dtype, options.keywords, lowering.fused
    needs_means = jax.tree.leaves(lowering.sources)[0].context.needs_means
    scales: list[units.Scale] = []

    def start(k: KernelState, first: Examples, second: Examples | None = None) -> KernelState:
        if isinstance(first, Kernel):
            scales.extend([units.Scale.ordinary(dtype)] if in_units else [])
            return input_state.from_kernel(k, first, dtype, options.ntk)
        a, mask1 = read(k, first)
        b, mask2 = (None, None) if second is None else read(k, second)
        b = None if second is first else b
        equal, head = input_state.equal_sets(a, b), program
        if lowering.traits.compares_sets:
            equal &= input_state.equal_masks(mask1, mask2)
        if in_units and rest:
            scale, a, b = units.of_inputs(a, b)
            if program:
                head, scale = units.rescaled(program, scale, k.spatial, options.ntk)
            scales.append(scale)
        elif in_units:  # The backend keeps to the range, and this last step leaves the units.
            head = (*program, ops.scaling(1.0))
        if not fused:
            k = input_state.from_arrays(k, a, b, options.ntk)
            k = k.replace(means=input_state.as_means(k, a, b) if needs_means else None)
            k = k.replace(x1_is_x2=equal, cov2=k.cov1 if second is first else k.cov2)
            return input_state.parted_by_masks(input_state.with_masks(k, mask1, mask2))
        shown = jax.tree.map(lambda m: ~input_state.channels_last(m, k).all(-1), (mask1, mask2))
        if fused.masks:
            a = fused.masks.attached(a, shown[0])
            b = None if b is None else fused.masks.attached(b, shown[1])
        k = _fused(head, a, b, equal, fused, lowering.platform, options, bool(rest))
        k = k.replace(x1_is_x2=equal, cov2=k.cov1 if second is first else k.cov2)
        return _without_hidden(k, fused.masks, *shown) if fused.masks else k

    def read(k: KernelState, x: Examples) -> tuple[Array, Array | None]:
        values, mask = masks.split(at_run_time(jnp.asarray(x)), keywords["mask_constant"])
        values = input_state.channels_last(values.astype(dtype), k)
        if lowering.flattens:  # XLA would join this reshape to later ones, and copy the data.
            values = at_run_time(values.reshape(values.shape[0], math.prod(values.shape[1:])))
        return values, mask

    def enter(k: KernelState) -> KernelState:
        if alone and keywords["pattern"] is not None:
            k = k.replace(cov2=k.cov1, mask2=k.mask1)  # The two sides may have different graphs.
        return k.replace(context=context)

    def finish(k: KernelState) -> Kernel:
        k = k.pinned() if k.cov1 is not None else k
        k = k.with_diagonal_spatial() if options.cuts_diagonal and not k.flaw else k
        unasked = [name for name in (*MATRICES, "x1_is_x2") if name not in options.fields]
        return Kernel(**k.asdict()).replace(**dict.fromkeys(unasked + ["cov2", "mask2"] * alone))

    states = jax.tree.map(start, lowering.sources, x1, *([] if x2 is None else [x2]))
    alone = x2 is None and all(k.cov2 is None for k in jax.tree.leaves(states))
    context = Context(keywords, needs_means=needs_means)
    states = jax.tree.map(enter, states)
    if lowering.traits.compares_sets:
        states = input_state.compared_as_a_whole(states)
    if fused:
        (states,) = jax.tree.leaves(states)
    # A rule of the user's cannot run dry, as units need it to, so it is given true values.
    for plain, chain in itertools.groupby(
        rest, lambda s: not in_units or s[0]._requirements().foreign
    ):
        steps = list(chain)
        if scales or not plain:
            states = _in_units([] if plain else steps, states, scales, options)
            scales = []
        for step, place in steps if plain else ():
            states = step._kernel(states, place)
    return jax.tree.map(finish, states)


def _in_units(
    chain: Chain, states: States, scales: list[units.Scale], options: KernelOptions
) -> States:
    """The true output of `chain`, from states of these scales, or of true values if none."""
    inputs, nesting = jax.tree.flatten(states)
    ledger = units.Ledger(len(inputs), options.ntk)

    def run(inputs: list[KernelState]) -> States:
        pairs = zip(inputs, ledger.table.inputs, strict=True)
        items = jax.tree.unflatten(nesting, [Scaled(k, value, ledger) for k, value in pairs])
        for step, place in chain:
            items = step._kernel_in_units(items, place)
        return jax.tree.map(lambda item: item.in_unit(0), items)

    run([k.dry() for k in inputs])
    ledger.settle(scales or [units.Scale.ordinary(options.dtype)] * len(inputs))
    return run(inputs)


def _fused(
    program: ops.Program,
    x1: Array,
    x2: Array | None,
    equal: Array,
    fused: Fused,
    platform: str,
    options: KernelOptions,
    goes_on: bool,
) -> KernelState:
    plain: tuple[Callable[..., Any], ...] = dispatch.kernels, dispatch.variances
    # A program that is kept would miss a change to what a user's activation reads.
    is_kept = options.requirements.foreign and not any(
        isinstance(part, StaticFunction)
        for part in staleness.static_parts(jax.tree.structure(program))
    )
    kernels, variances = (
        functools.partial(function, backend=fused.backend, platform=platform)
        for function in (_COMPILED_ALONE if is_kept else plain)
    )

    def within(x: Array) -> Array:
        if fused.output.diagonal_batch:
            return variances(program, x)
        return kernels(program, x, None, ntk=False)[0]

    between = program if x2 is None else structure.between_sets(program, equal)
    nngp, ntk = kernels(between, x1, x2, ntk=options.ntk)
    k = fused.output.replace(nngp=nngp, ntk=ntk)
    if not (goes_on or {"cov1", "cov2"} & {*options.fields}):
        return k
    cov1, cov2 = jax.tree.map(within, (x1, x2))
    same = sameness.same_examples(x1, x2)
    if structure.drops(program):
        same &= jnp.eye(same.shape[0], same.shape[1], dtype=bool) & equal
    return k.replace(cov1=cov1, cov2=cov2, same=same)


def _without_hidden(
    k: KernelState, layout: masking.Masks, shown1: Array, shown2: Array | None
) -> KernelState:
    """The fused state with its masks, and with zeros for the examples that are wholly hidden."""
    first, other = jax.tree.map(layout.hidden_examples, (shown1, shown2))
    second = first if other is None else other

    def zeroed(matrix: Array | None, rows: Array, columns: Array) -> Array | None:
        if matrix is None:
            return None
        hidden = rows if matrix.ndim == 1 else rows[:, :, None] | columns[:, None]
        return jnp.where(hidden if matrix.ndim == 3 else hidden[-1], 0, matrix)

    mask1, mask2 = jax.tree.map(lambda h: jnp.expand_dims(h[-1], k.channel_axis), (first, other))
    return k.replace(
        nngp=zeroed(k.nngp, first, second),
        ntk=zeroed(k.ntk, first, second),
        cov1=zeroed(k.cov1, first, first),
        cov2=zeroed(k.cov2, second, second),
        same=None if k.same is None else k.same & (first[-1][:, None] == second[-1][None]),
        mask1=mask1,
        mask2=mask2,
    )
