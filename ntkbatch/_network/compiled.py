"""One kind of call of a kernel function, compiled once, and the operands that it is given."""

import functools
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arguments, compat, wide
from ntkbatch._core import get as getting
from ntkbatch._core.kernel import Kernel
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._jaxpr import staleness
from ntkbatch._network import inputs, lowering, rescaling
from ntkbatch._network.evaluate import evaluate
from ntkbatch._network.inputs import Examples
from ntkbatch._network.lowering import Lowering
from ntkbatch._network.options import KernelOptions
from ntkbatch._network.rule import Chain, KernelRule
from ntkbatch._network.state import Keywords
from ntkbatch._program.packing import PackedProgram


class PackedNetwork(Node):
    """A network's hyperparameters as few arrays: the fused layers' program, and the rest."""

    _children = ("program", "floats", "others")
    program: PackedProgram | None
    floats: np.ndarray | tuple[()]
    """The leaves of the layers that are not fused: first those that are numbers, as one array."""
    others: list[AnyArray | None]
    structure: TreeDef
    places: tuple[str, ...]
    in_units: bool

    def __init__(self, layer: KernelRule, how: Lowering, dtype: np.dtype, in_units: bool) -> None:
        chain, count = list(layer._chain("")), how.fused.count if how.fused else 0
        head, rest = chain[:count], chain[count:]
        values, structure = jax.tree.flatten([step for step, _ in rest])
        floats = [h for h in values if isinstance(h, float)]
        self._set(
            program=lowering.program_of(head, how.sources, dtype, in_units) if head else None,
            # An empty array inside `shard_map` crashes the compiler of jaxlib 0.11.
            floats=np.array(floats, dtype) if floats else (),
            others=[None if isinstance(h, float) else h for h in values],
            structure=structure,
            places=tuple(place for _, place in rest),
            in_units=in_units,
        )

    def rest(self, dtype: np.dtype) -> Chain:
        floats = iter(self.floats)
        leaves = [next(floats) if h is None else jnp.asarray(h, dtype) for h in self.others]
        return list(zip(self.structure.unflatten(leaves), self.places, strict=True))


class CompiledCall:
    """Holds no layer or array, so the cache that it is in keeps nothing else alive."""

    def __init__(self, how: Lowering, outline: KernelOptions) -> None:
        def kernel_fn(
            network: PackedNetwork,
            x1: Examples,
            x2: Examples | None,
            keywords: Keywords,
            same: bool,
        ) -> Examples:
            if widens:
                network, (x1, x2) = wide.widened(network), wide.restored((x1, x2))
            program = network.program.unpacked(dtype) if network.program else ()
            options = outline._replace(keywords=keywords, compute_dtype=dtype)
            x2 = x1 if same else x2
            kernels = evaluate(program, network.rest(dtype), x1, x2, how, options, network.in_units)
            return wide.narrowed(kernels) if widens else kernels

        dtype = self.dtype = outline.dtype
        widens = self.widens = wide.is_needed(dtype)
        self.lowering = how
        self._run: Callable[..., Examples] = jax.jit(kernel_fn, static_argnames="same")
        if outline.requirements.foreign:  # A user's rule may not be traceable, or not be pure.
            self._run = kernel_fn
        elif outline.requirements.opaque and not compat.is_tracing():
            self._run = functools.partial(_run_fresh, kernel_fn, {False: {}, True: {}})
        self._packed: weakref.WeakKeyDictionary[KernelRule, dict[bool | None, PackedNetwork]] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(
        self,
        network: PackedNetwork,
        x1: Examples,
        x2: Examples | None,
        options: KernelOptions,
        same: bool = False,
    ) -> PyTree:
        """`same` says that x2 is the very object that x1 is."""
        sources, keywords = self.lowering.sources, options.keywords
        if who := jax.tree.leaves(sources)[0].context.whole_positions:
            inputs.check_whole_positions(who, sources, (x1, x2), keywords["mask_constant"])
        sets = jax.tree.map(self._loaded, (x1, None if same else x2), is_leaf=inputs.is_kernel)
        if self.widens:
            data = network, *wide.protected(sets)
            kernels = wide.call(lambda *data: self._run(*data, keywords, same=same), *data)
        else:
            kernels = self._run(network, *sets, keywords, same=same)
        return jax.tree.map(
            lambda k: getting.select(k, options.get), kernels, is_leaf=inputs.is_kernel
        )

    def pack(self, layer: KernelRule, reach: float | None) -> PackedNetwork:
        """`reach` is that of the inputs, if they can be seen."""
        ordinary = None if reach is None else rescaling.is_ordinary(reach, self.dtype)
        if ordinary in self._packed.get(layer, ()):
            return self._packed[layer][ordinary]
        leaves, tree = jax.tree.flatten(layer, lambda x: isinstance(x, arguments.Constant))
        distinct = {id(h): h for h in leaves}
        values = {key: self._hyperparameter(h) for key, h in distinct.items()}
        checked = jax.tree.unflatten(tree, [values[id(h)] for h in leaves])
        in_units = rescaling.needs_units(checked, ordinary, self.dtype)
        network = PackedNetwork(checked, self.lowering, self.dtype, in_units)
        network = wide.protected(network) if self.widens else network
        if all(isinstance(h, float) for h in values.values()):  # Tracers must not be kept.
            self._packed.setdefault(layer, {})[ordinary] = network
        return network

    def _hyperparameter(self, value: object) -> object:
        """Checked again, since `jax.tree.map` goes around the constructors."""
        if not isinstance(value, arguments.Constant):
            return arguments.scalar("hyperparameter", value)
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else np.asarray(x, self.dtype), value
        )

    def _loaded(self, x: AnyArray | Kernel) -> AnyArray | Kernel:
        """Reads and casts a host array. Left to JAX, 64-bit integers would wrap around."""
        if isinstance(x, jax.Array | Kernel | wide.Words):
            return x
        # Narrower floats stay as they are until they have been compared with `mask_constant`.
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < self.dtype.itemsize
        return np.asarray(x, x.dtype.newbyteorder("=") if narrow else self.dtype)


def _run_fresh(
    function: Callable[..., Examples], programs: dict[bool, dict], *args: object, same: bool
) -> Examples:
    """Compiles again once a user's activation, or what it reads, has changed."""
    arrays = jax.tree.map(jnp.asarray, args)
    return staleness.run_compiled(programs[same], functools.partial(function, same=same), *arrays)
