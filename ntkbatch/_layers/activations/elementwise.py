"""Activations that the user defines, by a formula for their kernel or by the function alone."""

import math
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments, compat, constants
from ntkbatch._core.hints import vary_like
from ntkbatch._core.sameness import pin
from ntkbatch._layers.activations import hermite_table
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._network.state import Changes, KernelState
from ntkbatch._network.static_function import StaticFunction
from ntkbatch._program import angles, ops
from ntkbatch._program.pair import Pair

Function = Callable[..., Array]

# With fewer nodes the rule's own error shows in the first digits, and programs may rely on those.
_LEAST_SERIES_DEG = 10
_TERMS_AT_ONCE = 8
_tables: weakref.WeakKeyDictionary[Function, dict[object, tuple[object, ops.Compiled | str]]]
_tables = weakref.WeakKeyDictionary()
"""By function, `deg` and type: what the functions read, and the table that they then gave."""


class UserDefined(Pointwise):
    _opaque = True
    fn: Function | None

    def _set_functions(self, **functions: Function | None) -> None:
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"`{name}` must be a function, but is {function!r}.")
            self._set(**{name: None if function is None else StaticFunction(function)})

    def _function(self, x: Array) -> Array:
        if self.fn is None:
            raise NotImplementedError("This Elementwise has no `apply_fn`. Give it `fn`.")
        return _each(self.fn, x)


class Elementwise(UserDefined):
    """An activation given by its kernel. All three functions take and return scalars.

    Args:
        fn: The activation f. Only `apply_fn` needs it.
        nngp_fn: Maps (K, q1, q2) to E[f(u) f(v)]. Only `kernel_fn` needs it.
        d_nngp_fn: Maps (K, q1, q2) to E[f'(u) f'(v)]. By default it is the derivative of `nngp_fn`
            in K, which is the same by Price's theorem.

    Returns:
        An activation layer, with no params.

    Example:
        >>> square = stax.Elementwise(lambda x: x**2, lambda k, q1, q2: q1 * q2 + 2 * k**2)
        >>> print(stax.serial(stax.Dense(1), square).kernel_fn(np.ones((1, 1)), None, "nngp"))
        [[3.]]
    """

    nngp_fn: Function | None
    d_nngp_fn: Function | None

    def __init__(
        self,
        fn: Function | None = None,
        nngp_fn: Function | None = None,
        d_nngp_fn: Function | None = None,
    ) -> None:
        if fn is None and nngp_fn is None:
            raise ValueError(
                "Elementwise needs `fn` for `apply_fn`, `nngp_fn` for `kernel_fn`, or both."
            )
        self._set_functions(fn=fn, nngp_fn=nngp_fn, d_nngp_fn=d_nngp_fn)

    def _describe(self, k: KernelState, who: str) -> Changes:
        static = super()._describe(k, who)
        if self.nngp_fn is None:
            raise NotImplementedError(
                f"{who} has no kernel. Give it `nngp_fn`, or use ElementwiseNumerical."
            )
        return static

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        assert self.nngp_fn is not None
        functions = self.nngp_fn, self.d_nngp_fn or _slope(self.nngp_fn)
        # Rounding must not make K^2 exceed q1 q2: formulas take the root of the difference.
        same = angles.coincide(pair.gap, pair.q1, pair.q2)
        cov, q2 = (pin(a, jnp.where(same, pair.q1, a)) for a in (pair.cov, pair.q2))
        value, slope = (_each(f, cov, pair.q1, q2) for f in functions)
        return value.astype(pair.cov.dtype), slope.astype(pair.cov.dtype)


class ElementwiseNumerical(UserDefined):
    """Any smooth activation, with its kernel by Gauss-Hermite quadrature.

    From `deg` 10 on, the kernel is at least 2 `deg` terms of Mehler's series, whose coefficients
    come from as many nodes. Below, it is a double sum over `deg` nodes for each of x and y, with
    u = sqrt(q1) x and v = sqrt(q2) (x cos t + y sin t) (Han et al., 2022), which is far slower. The
    error grows with the variance, and is large if `fn` has a kink.

    Args:
        fn: The activation, from a scalar to a scalar.
        deg: The degree of the quadrature. Raise it until the kernel stops changing.
        df: The derivative of `fn`. By default JAX finds it.

    Returns:
        An activation layer, with no params.

    Example:
        >>> net = stax.serial(stax.Dense(1), stax.ElementwiseNumerical(jax.nn.silu, 20))
        >>> print(f"{net.kernel_fn(np.ones((1, 1)), None, 'nngp').item():.3f}")
        0.356
    """

    deg: int
    fn: Function
    df: Function | None

    def __init__(self, fn: Function, deg: int, df: Function | None = None) -> None:
        if fn is None:
            raise TypeError("`fn` must be a function, but is None.")
        self._set_functions(fn=fn, df=df)
        self._set(deg=arguments.positive("deg", deg))

    @property
    def _terms(self) -> int:
        return -(-2 * self.deg // hermite_table.GROUP) * hermite_table.GROUP

    @property
    def _fn_and_slope(self) -> tuple[Function, Function]:
        return self.fn, self.df or _slope(self.fn)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        s1, s2 = angles.root(pair.q1), angles.root(pair.q2)
        rule = self._double_sum if self.deg < _LEAST_SERIES_DEG else self._series
        value, slope = rule(pair, s1, s2)
        # Where a variance is 0 the angle is fixed, and so misses the derivative in K.
        return value + jnp.where(s1 * s2 == 0, pair.cov * slope, 0), slope

    def _series(self, pair: Pair, s1: Array, s2: Array) -> list[Array]:
        dtype, cosine = pair.cov.dtype, pair.cosine
        nodes, matrix = (a.astype(dtype) for a in hermite_table.gauss_hermite(self._terms))
        matrix = np.pad(matrix, ((0, 0), (0, -len(nodes) % _TERMS_AT_ONCE)))
        matrix = matrix.T.reshape(-1, _TERMS_AT_ONCE, len(nodes))

        def coefficients(f: Function, s: Array) -> Array:
            values = _each(f, jnp.tensordot(nodes, s, 0, precision="highest")).astype(dtype)
            return jnp.tensordot(matrix, values, 1, precision="highest")

        def terms(group: Array | int, sides: list[list[Array]]) -> list[Array]:
            # No power is carried from group to group, since reverse mode would keep each.
            power, square = jnp.ones_like(cosine), cosine**_TERMS_AT_ONCE
            for bit in range((len(matrix) - 1).bit_length()):
                power, square = jnp.where(group >> bit & 1, power * square, power), square**2
            sums = [jnp.zeros_like(cosine)] * 2
            for k in reversed(range(_TERMS_AT_ONCE)):
                sums = [t * cosine + a[k] * b[k] for t, (a, b) in zip(sums, sides, strict=True)]
            return [total * power for total in sums]

        def add(sums: list[Array], group: tuple[Array, list[list[Array]]]) -> tuple[list, None]:
            return jax.tree.map(jnp.add, sums, terms(*group)), None

        sides = [[coefficients(f, s) for s in (s1, s2)] for f in self._fn_and_slope]
        zeros = vary_like([jnp.zeros_like(cosine)] * 2, (cosine, sides))
        groups = np.arange(len(matrix), dtype=np.int32), sides
        return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, groups, reverse=True)[0]

    def _double_sum(self, pair: Pair, s1: Array, s2: Array) -> list[Array]:
        dtype, functions = pair.cov.dtype, self._fn_and_slope
        along, across = s2 * pair.cosine, s2 * pair.sine

        def terms(node: Array) -> list[Array]:
            x, y, weight = node
            u, v = s1 * x, along * x + across * y
            return [(weight * _each(f, u) * _each(f, v)).astype(dtype) for f in functions]

        def add(sums: list[Array], node: Array) -> tuple[list[Array], None]:
            return jax.tree.map(jnp.add, sums, terms(node)), None

        # One node at a time, so that memory does not grow with `deg`. The first is not in the
        # loop, whose carry then varies under `shard_map` as the function's own data do.
        first, *rest = nodes = _nodes(self.deg).astype(dtype)
        step = jax.checkpoint(add, prevent_cse=False)
        return lax.scan(step, terms(first), nodes[1:])[0] if rest else terms(first)

    def _lower(self, k: KernelState) -> ops.Op | str:
        if self.deg < _LEAST_SERIES_DEG:
            return f"is fused only if its `deg` is at least {_LEAST_SERIES_DEG}"
        return super()._lower(k)

    @property
    def _compiled(self) -> ops.Compiled | str:
        known, state = _tables.setdefault(self.fn, {}), constants.snapshot((self.fn, self.df))
        key = self.deg, jnp.result_type(float)
        read, before = known.get(key, (None, ""))
        if read != state:
            found = self._tabulated()
            if isinstance(found, str) and not isinstance(before, str):
                # A plan may count on the table. One of NaNs leaves every entry to XLA.
                found = before._replace(data=b"\xff" * len(before.data))
            known[key] = state, found
        return known[key][1]

    def _tabulated(self) -> ops.Compiled | str:
        def both(points: Array) -> Array:
            return jnp.stack([_each(f, points).astype(points.dtype) for f in self._fn_and_slope])

        count = self._terms
        with compat.outside_transforms(), compat.enable_x64(True):
            try:
                traced = jax.make_jaxpr(both)(np.zeros(1))
            except (TypeError, ValueError):
                return "has a function that fails in float64"
            if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
                return "has a function that reads a traced value"
            with jax.debug_nans(False), jax.debug_infs(False):
                table = hermite_table.tabulated(lambda x: np.array(jax.jit(both)(x)), count)
        if table is None:
            return "has a function that is not smooth away from 0"
        return ops.Compiled("Tabulated", count, hermite_table.columns(count), table)


def _nodes(deg: int) -> np.ndarray:
    """Rows (x, y, weight) for two standard normal variables, small weights first."""
    # Golub and Welsch (1969): the nodes are the eigenvalues of the three-term recurrence.
    points, vectors = np.linalg.eigh(np.diag(np.sqrt(np.arange(1.0, deg)), -1))
    weights = np.outer(vectors[0] ** 2, vectors[0] ** 2)
    rows = np.stack([*np.meshgrid(points, points, indexing="ij"), weights], -1).reshape(-1, 3)
    return rows[np.argsort(rows[:, 2])]


def _slope(function: Function) -> Function:
    """The derivative in the first argument."""
    return jax.grad(lambda x, *rest: jnp.asarray(function(x, *rest)).astype(x.dtype))


def _each(function: Function, *arrays: Array) -> Array:
    """A function of scalars, at every entry of arrays that broadcast."""
    broadcast = jnp.broadcast_arrays(*arrays)
    result = jax.vmap(lambda *scalars: function(*scalars))(*(a.ravel() for a in broadcast))
    if getattr(result, "shape", None) != (math.prod(broadcast[0].shape),):
        raise ValueError(f"An activation's functions must return one scalar; {function!r} doesn't.")
    return result.reshape(broadcast[0].shape)
