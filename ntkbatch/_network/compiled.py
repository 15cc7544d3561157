"""One kind of call of a kernel function, compiled once, and the operands that it is given."""

import weakref
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arguments, wide
from ntkbatch._core import get as getting
from ntkbatch._network import inputs, keywords, lowering
from ntkbatch._network.evaluate import evaluate

if TYPE_CHECKING:
    from ntkbatch._network.layer import Layer


class Compiled:
    """Holds no layer or array, so the shelf it is on keeps nothing else alive."""

    def __init__(self, found: lowering.Lowering, fields: tuple[str, ...], dtype: Any) -> None:
        def kernel_fn(program: Any, packed: Any, x1: Any, x2: Any, static: Any, kw: Any) -> Any:
            if widens:
                program, packed = wide.widened((program, packed))
                x1, x2 = wide.restored((x1, x2))
            (floats, others), (structure, places, tame, aliased) = packed, static
            unpacked = iter(floats)
            layers = structure.unflatten([next(unpacked) if h is None else h for h in others])
            rest = list(zip(layers, places, strict=True))
            x2 = x1 if aliased else x2
            kernels = evaluate(program, rest, x1, x2, found, fields, dtype, kw, tame)
            return wide.narrowed(kernels) if widens else kernels

        widens = self.widens = wide.is_needed(dtype)
        self.route, self.dtype = found, dtype
        self._run: Any = kernel_fn if found.eager else jax.jit(kernel_fn, static_argnums=4)
        self._operands: weakref.WeakKeyDictionary[Layer, Any] = weakref.WeakKeyDictionary()

    def __call__(
        self, operands: Any, x1: Any, x2: Any, aliased: bool, get: getting.Get, kw: Any
    ) -> Any:
        program, packed, static = operands
        sources = self.route.sources
        if who := inputs.leaves(sources)[0].context.whole_positions:
            keywords.check_whole_positions(who, sources, (x1, x2), kw["mask_constant"])
        x1, x2 = _loaded((x1, None if aliased else x2), self.dtype)
        if self.widens:
            data = program, packed, *wide.protected((x1, x2))
            kernels = wide.call(lambda *data: self._run(*data, (*static, aliased), kw), *data)
        else:
            kernels = self._run(program, packed, x1, x2, (*static, aliased), kw)
        return jax.tree.map(lambda k: getting.select(k, get), kernels, is_leaf=inputs.is_kernel)

    def pack(self, layer: "Layer", reach: float | None) -> Any:
        """The hyperparameters as few arrays, since each argument costs time to compile and send."""
        from ntkbatch._network import rescaling  # It imports the layers, which import this.

        ordinary = None if reach is None else rescaling.is_ordinary(reach, self.dtype)
        if ordinary in self._operands.get(layer, ()):
            return self._operands[layer][ordinary]
        leaves, whole = jax.tree.flatten(layer, lambda x: isinstance(x, arguments.Constant))
        cast = {id(h): _hyperparameter(h, self.dtype) for h in {id(h): h for h in leaves}.values()}
        checked = jax.tree.unflatten(whole, [cast[id(h)] for h in leaves])
        tame = not rescaling.forgets_scale(layer) if ordinary is None else ordinary
        chain, tame = list(checked._chain("")), tame and rescaling.is_tame(checked, self.dtype)
        head, rest = chain[: self.route.fused], chain[self.route.fused :]
        known = all(isinstance(h, float) for h in cast.values())
        dtype = self.dtype if known else jax.dtypes.canonicalize_dtype(self.dtype)
        program = lowering.lower(head, self.route.sources, dtype, tame) if head else ()
        values, structure = jax.tree.flatten([step for step, _ in rest])
        floats: Any = [h for h in values if isinstance(h, float)]
        # An empty array inside `shard_map` crashes the compiler of jaxlib 0.11.
        floats = np.array(floats, self.dtype) if floats else ()
        others = [None if isinstance(h, float) else h for h in values]
        data = program, (floats, others)
        static = structure, tuple(place for _, place in rest), tame
        operands = *(wide.protected(data) if self.widens else data), static
        if known:  # Tracers must not be kept.
            self._operands.setdefault(layer, {})[ordinary] = operands
        return operands


def _hyperparameter(value: Any, dtype: Any) -> Any:
    def cast(array: Any) -> Any:
        if isinstance(array, jax.Array):
            return jnp.asarray(array, jax.dtypes.canonicalize_dtype(dtype))
        return np.asarray(array, dtype)

    if isinstance(value, arguments.Constant):
        return jax.tree.map(cast, value)
    # Checked again, since `jax.tree.map` goes around the constructors.
    value = arguments.scalar("hyperparameter", value)
    return value if isinstance(value, float) else cast(value)


def _loaded(data: Any, dtype: Any) -> Any:
    """Reads and casts host arrays. Left to JAX, 64-bit integers would wrap around to 32 bits."""

    def load(x: Any) -> Any:
        if isinstance(x, jax.Array) or inputs.is_kernel(x):
            return x
        # Narrower floats stay as they are until they have been compared with `mask_constant`.
        narrow = x.dtype.kind == "f" and x.dtype.itemsize < np.dtype(dtype).itemsize
        return np.asarray(x, x.dtype.newbyteorder("=") if narrow else dtype)

    return jax.tree.map(load, data, is_leaf=inputs.is_kernel)
