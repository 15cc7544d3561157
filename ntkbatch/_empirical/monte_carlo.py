"""The mean of a finite network's kernels over draws of its parameters."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ntkbatch._core import arguments, arrays, cache, compat
from ntkbatch._core import get as gets
from ntkbatch._core.types import PyTree
from ntkbatch._empirical import rows
from ntkbatch._empirical.finite_network import Network
from ntkbatch._empirical.kernel_fns import KERNELS, AxisOrAxes, Get, empirical_kernel_fn
from ntkbatch._empirical.methods import NtkImplementation
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.models import Model, library_class
from ntkbatch._empirical.sets import Sets
from ntkbatch._engine.analysis import call
from ntkbatch._engine.batch import batch
from ntkbatch._jaxpr import staleness
from ntkbatch._runtime.progress import Progress

Sample = Callable[[jax.Array], tuple[jax.Array, object]]
"""From a key to the next key and one network's kernels."""
State = tuple[jax.Array, object]
"""The next key, and the sum of the kernels so far."""


def monte_carlo_kernel_fn(
    init_fn: Callable[..., object],
    apply_fn: Any,
    key: jax.Array,
    n_samples: int | Iterable[int],
    batch_size: int = 0,
    device_count: int = -1,
    store_on_device: bool = True,
    trace_axes: AxisOrAxes = (-1,),
    diagonal_axes: AxisOrAxes = (),
    vmap_axes: object = None,
    implementation: NtkImplementation | int = NtkImplementation.AUTO,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
) -> Callable[..., PyTree]:
    """Returns `kernel_fn(x1, x2, get, **kwargs)`, the mean of the kernels of random networks.

    It approaches the analytic kernel as the width and the number of samples grow. Each sample is
    `batch` of `empirical_kernel_fn`, and the arguments that are not listed here are theirs.

    Args:
        init_fn: Gives `(output_shape, params)` from a key and the shape of x1.
        apply_fn: The network. If it takes `rng=`, each sample gives it a key of its own.
        key: Fixes the networks, which are the same in every call.
        n_samples: How many networks. With several numbers, `kernel_fn` returns a generator of the
            running means after that many, in rising order.

    Returns:
        The kernel function. It gives the kernel that `get` names, "nngp" or "ntk", or a named tuple
        of several; None means both.

    Example:
        >>> init_fn, apply_fn, _ = stax.Dense(8)
        >>> sampled = nb.monte_carlo_kernel_fn(init_fn, apply_fn, jax.random.key(0), 2)
        >>> round(float(sampled(jnp.ones((1, 4)), None, "ntk")[0, 0]), 3)
        1.0
    """
    if not callable(init_fn):
        raise TypeError(
            "`init_fn` must be a function of a key and a shape, the first of a network's three, "
            f"not {type(init_fn).__name__}."
        )
    _check_key(key)
    several = isinstance(n_samples, Iterable) and getattr(n_samples, "ndim", 1) > 0
    counts = _counts(n_samples if several else [n_samples])  # type: ignore[arg-type]
    empirical = empirical_kernel_fn(apply_fn, trace_axes, diagonal_axes, vmap_axes, implementation)
    batched = batch(empirical, batch_size, device_count, store_on_device, progress=False)
    takes_rng = _takes_rng(apply_fn)

    programs = cache.ProgramCache()

    def initialize(key: jax.Array, shapes: Mixed) -> tuple[jax.Array, object, jax.Array]:
        key, own = jax.random.split(key)
        for_params, for_dropout = jax.random.split(own)
        initialized = init_fn(for_params, shapes.tree())
        return key, _params_in(initialized), for_dropout

    def takes_rows(x: object, keywords: dict[str, object]) -> bool:
        def f(x: object) -> object:
            _, params, rng = initialize(key, _shapes_of(x))
            network = Network(Model(apply_fn), params)
            return network(network.weights, x, keywords | ({"rng": rng} if takes_rng else {}))

        return rows.are_rows(f, x)

    def kernel_fn(x1: object, x2: object = None, get: Get = None, **kwargs: object) -> object:
        get = gets.canonical(get, KERNELS) or KERNELS
        for name in {"rng", "params"} & kwargs.keys():
            raise TypeError(f"Each sample draws its own `{name}` from `key`. Leave out `{name}=`.")
        if call.may_be_rows(x1):
            keywords = Sets(*rows.stacked(x1, x2), kwargs).first.tree()[1]
            x1, x2 = rows.stacked(x1, x2) if takes_rows(x1, keywords) else (x1, x2)
        x1 = arrays.as_examples(x1, "x1")
        x2 = None if arrays.second_set(x2) is None else arrays.as_examples(x2, "x2")
        if not jax.tree.leaves(x1):
            raise TypeError("The kernel function needs its first set of examples, `x1`.")

        def sample(key: jax.Array) -> tuple[jax.Array, object]:
            key, params, rng = staleness.run_compiled(programs, initialize, key, _shapes_of(x1))
            kernels = batched(x1, x2, get, params, **kwargs, **({"rng": rng} if takes_rng else {}))
            return key, kernels if isinstance(get, str) else _named(kernels, get)

        means = (_in_program if compat.is_tracing() else _on_host)(sample, key, counts)
        if several:
            return means
        (mean,) = means
        return mean

    return kernel_fn


def _shapes_of(x: object) -> Mixed:
    return Mixed(jax.tree.map(lambda array: array.shape, x))


def _check_key(key: jax.Array) -> None:
    if not arrays.is_one_key(key):
        raise TypeError(f"`key` must be one key, such as `jax.random.key(0)`, but is {key!r}.")


def _counts(n_samples: Iterable[object]) -> list[int]:
    counts = sorted({arguments.positive("n_samples", n) for n in n_samples})
    if not counts:
        raise ValueError("`n_samples` is empty. Give a number of samples, or several.")
    return counts


def _takes_rng(apply_fn: Any) -> bool:
    if isinstance(apply_fn, library_class("flax.linen", "Module")):
        return True
    try:
        parameters = inspect.signature(apply_fn).parameters.values()
    except ValueError:  # It has no signature to read.
        return True
    return any(p.name == "rng" or p.kind is p.VAR_KEYWORD for p in parameters)


def _params_in(initialized: object) -> object:
    """Bare weights and biases are a pair too, and half of them would pass for the params."""
    if isinstance(initialized, tuple | list) and len(initialized) == 2:
        types = [getattr(size, "dtype", int) for size in jax.tree.leaves(initialized[0])]
        if all(jnp.issubdtype(dtype, jnp.integer) for dtype in types):
            return initialized[1]
    raise TypeError("`init_fn` must return `(output_shape, params)`. The shape may be None.")


def _named(kernels: object, names: tuple[str, ...]) -> object:
    """A `MonteCarloKernel` for each output of the network."""
    old, new = (gets.named_tuple(kind, names) for kind in ("EmpiricalKernel", "MonteCarloKernel"))
    return jax.tree.map(
        lambda fields: jax.tree.map(new, *fields), kernels, is_leaf=lambda x: isinstance(x, old)
    )


def _on_host(sample: Sample, key: jax.Array, counts: list[int]) -> Iterator[object]:
    """Each sample is a call of its own, so `batch` has all its strategies to choose from."""
    total, done = None, 0
    for count in counts:
        with Progress(count - done, None, "sample") as progress:
            for _ in range(done, count):
                key, kernels = sample(key)
                # Without waiting, the parameters of many networks would be queued at once.
                total = jax.block_until_ready(kernels if total is None else _add(total, kernels))
                del kernels
                progress.advance()
        done = count
        yield _mean(total, count)


def _in_program(sample: Sample, key: jax.Array, counts: list[int]) -> Iterator[object]:
    """Under a transform, where a loop in Python would be unrolled."""

    def step(state: State, _: None) -> tuple[State, None]:
        key, kernels = sample(state[0])
        return (key, _add(state[1], kernels)), None

    # Or reverse mode would keep the activations of every network.
    recomputed = jax.checkpoint(step, prevent_cse=False)
    state = key, jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, key)[1])
    for done, count in zip([0, *counts], counts, strict=False):
        state, _ = lax.scan(recomputed, state, length=count - done)
        yield _mean(state[1], count)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: object, kernels: object) -> object:
    return jax.tree.map(jnp.add, total, kernels)


def _mean(total: object, count: int) -> object:
    return jax.tree.map(lambda summed: summed / count, total)
