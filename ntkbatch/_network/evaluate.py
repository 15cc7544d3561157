"""The traced computation behind a kernel function: the fused part, then the reference rules."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._backends import dispatch
from ntkbatch._core import sameness
from ntkbatch._core.kernel import MATRICES, Kernel
from ntkbatch._network import inputs, masks
from ntkbatch._network.lowering import Lowering
from ntkbatch._network.state import Context, KernelState
from ntkbatch._program import ops, units

if TYPE_CHECKING:
    from ntkbatch._network.layer import Layer

# For a call that is not compiled as a whole.
_ALONE = (
    jax.jit(dispatch.kernels, static_argnames=("backend", "platform", "ntk")),
    jax.jit(dispatch.variances, static_argnames=("backend", "platform")),
)


def evaluate(
    program: ops.Program,
    rest: list[tuple["Layer", str]],
    x1: Any,
    x2: Any,
    route: Lowering,
    fields: tuple[str, ...],
    dtype: Any,
    keywords: dict[str, Any],
    tame: bool,
) -> Any:
    """The `Kernel` of each output. Arrays that are not among `fields` are None.

    Unless the call is `tame`, kernels are held in units on the way.
    """
    from ntkbatch._network import rescaling  # It imports the layers, which import this.

    ntk, context = "ntk" in fields, Context(keywords)
    scales: list[units.Scale] = []

    def start(k: KernelState, a: Any, b: Any = None) -> KernelState:
        if isinstance(a, Kernel):
            scales.extend([] if tame else [units.Scale.ordinary(dtype)])
            return inputs.from_kernel(k, a, dtype, ntk)
        aliased = b is a
        (a, mask1), (b, mask2) = (
            (None, None) if x is None else masks.split(jnp.asarray(x), keywords["mask_constant"])
            for x in (a, b)
        )
        a, b = (x if x is None else inputs.channels_last(x.astype(dtype), k) for x in (a, b))
        b = None if aliased else b
        equal, fused = inputs.equal_sets(a, b), program
        if not tame:
            scale, (a, b) = units.of_inputs(a, b)
            fused, scale = units.rescaled(program, scale, k.spatial, ntk)
            scales.append(scale)
            if route.fused and not rest:
                fused = (*fused, units.conversion(scale, 0))
        if route.fused:
            cov = bool(rest) or "cov1" in fields or "cov2" in fields
            k = _fused(fused, a, b, route, ntk, cov)
        else:
            k = inputs.from_arrays(k, a, b, ntk)
        k = k.replace(x1_is_x2=equal)
        k = k.replace(cov2=k.cov1) if aliased else k
        return inputs.parted_by_masks(inputs.with_masks(k, mask1, mask2))

    def enter(k: KernelState) -> KernelState:
        if alone and keywords["pattern"] is not None:
            k = k.replace(cov2=k.cov1, mask2=k.mask1)  # The two sides may have different graphs.
        return k.replace(context=context)

    def finish(k: KernelState) -> Kernel:
        k = k.pinned() if k.cov1 is not None else k
        unasked = [name for name in (*MATRICES, "x1_is_x2") if name not in fields]
        absent: dict[str, Any] = dict.fromkeys(unasked + ["cov2", "mask2"] * alone)
        return Kernel(**k.asdict() | absent)

    states = jax.tree.map(start, route.sources, x1, *([] if x2 is None else [x2]))
    alone = x2 is None and all(k.cov2 is None for k in inputs.leaves(states))
    states = jax.tree.map(enter, states)
    if route.traits.compares_sets:
        states = inputs.compared_as_a_whole(states)
    in_units = not tame and bool(rest)
    if in_units:
        states = jax.tree.map(lambda k: rescaling.Scaled(k, scales.pop(0)), states)
    if route.fused:
        (states,) = inputs.leaves(states)
    if in_units:
        return jax.tree.map(lambda item: finish(item.in_unit(0)), rescaling.run(rest, states))
    for step, place in rest:
        states = step._kernel(states, place)
    return jax.tree.map(finish, states)


def _fused(
    program: ops.Program, x1: Array, x2: Array | None, route: Lowering, ntk: bool, cov: bool
) -> KernelState:
    k, backend, platform = route.handover, route.backend, route.platform
    compute, variances = _ALONE if route.eager else (dispatch.kernels, dispatch.variances)

    def between(a: Array, b: Array | None, ntk: bool) -> Any:
        return compute(program, a, b, backend=backend, platform=platform, ntk=ntk)

    def within(x: Array | None) -> Array | None:
        if x is None or not cov:
            return None
        if k.diagonal_batch:
            return variances(program, x, backend=backend, platform=platform)
        return between(x, None, False)[0]

    nngp, tangent = between(x1, x2, ntk)
    return k.replace(
        nngp=nngp,
        ntk=tangent,
        cov1=within(x1),
        cov2=within(x2),
        same=sameness.same_examples(x1, x2) if cov else None,
    )
