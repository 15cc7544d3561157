"""The NNGP and NTK of a finite network at given parameters."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from ntkbatch._core import arrays, cache, compat
from ntkbatch._core import get as gets
from ntkbatch._core.matmul import full_precision
from ntkbatch._core.traits import KernelFunction, Traits
from ntkbatch._core.types import PyTree
from ntkbatch._empirical import axes, methods, rows, sets
from ntkbatch._empirical.finite_network import Network
from ntkbatch._empirical.methods import NtkImplementation
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.models import Method, Model
from ntkbatch._empirical.problem import Problem, Settings
from ntkbatch._empirical.sets import Sets
from ntkbatch._engine.analysis import call
from ntkbatch._jaxpr import staleness

KERNELS = ("nngp", "ntk")
Get = str | Sequence[str] | None
AxisOrAxes = int | Sequence[int]


def empirical_nngp_fn(
    f: object,
    trace_axes: AxisOrAxes = (-1,),
    diagonal_axes: AxisOrAxes = (),
    *,
    method: Method = None,
) -> "EmpiricalNngp":
    """Returns `nngp_fn(x1, x2, params, **kwargs)`, which gives f(x1) f(x2)^T.

    The arguments are those of `empirical_kernel_fn`.

    Returns:
        The kernel function. For outputs (n, O) and the default axes, its result is (n1, n2).

    Example:
        >>> nngp_fn = nb.empirical_nngp_fn(lambda w, x: x @ w)
        >>> nngp_fn(jnp.array([[1.0, 0.0], [1.0, 2.0]]), None, jnp.ones((2, 1))).tolist()
        [[1.0, 3.0], [3.0, 9.0]]
    """
    return EmpiricalNngp(Model(f, method), trace_axes, diagonal_axes)


def empirical_ntk_fn(
    f: object,
    trace_axes: AxisOrAxes = (-1,),
    diagonal_axes: AxisOrAxes = (),
    vmap_axes: object = None,
    implementation: NtkImplementation | int = NtkImplementation.AUTO,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
    *,
    method: Method = None,
    trainable: object = None,
) -> "EmpiricalNtk":
    """Returns `ntk_fn(x1, x2, params, **kwargs)`, which gives J(x1) J(x2)^T.

    J is the Jacobian of `f` in its parameters. The arguments are those of `empirical_kernel_fn`.

    Returns:
        The kernel function. For outputs (n, O) its result is (n1, n2), or (n1, n2, O, O) with
        `trace_axes=()`.

    Example:
        >>> ntk_fn = nb.empirical_ntk_fn(lambda w, x: x @ w)
        >>> ntk_fn(jnp.array([[1.0, 0.0], [1.0, 2.0]]), None, jnp.ones((2, 1))).tolist()
        [[1.0, 1.0], [1.0, 5.0]]
    """
    model = Model(f, method)
    return EmpiricalNtk(model, trace_axes, diagonal_axes, vmap_axes, implementation, trainable)


def empirical_kernel_fn(
    f: object,
    trace_axes: AxisOrAxes = (-1,),
    diagonal_axes: AxisOrAxes = (),
    vmap_axes: object = None,
    implementation: NtkImplementation | int = NtkImplementation.AUTO,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
    *,
    method: Method = None,
    trainable: object = None,
) -> "EmpiricalKernels":
    """Returns `kernel_fn(x1, x2, get, params, **kwargs)`, for the NNGP and NTK of a finite network.

    Each axis of an output appears twice in its kernel, for x1 and then for x2, unless it is traced
    or diagonal. A tree of outputs gives a tree of results, with no terms between its leaves.

    Keywords go to `f`, and one given as `(for_x1, for_x2)` is split. With `rng=`, x2 gets the same
    key if it equals x1, and `fold_in(rng, 1)` if not.

    Args:
        f: A function `f(params, x, **kwargs)`, or a model of Flax, Equinox or Keras. A model that
            holds its parameters needs no `params`.
        trace_axes: Output axes over whose diagonal the mean is taken.
        diagonal_axes: Output axes of which only the diagonal is kept.
        vmap_axes: The axis of examples, or (input axes, output axes, {keyword: axis}). It promises
            that examples are independent. With None, that is read from the network's jaxpr.
        implementation: An `NtkImplementation`, or its number.
        _j_rules: Accepted as in neural-tangents, where it changes no value, and ignored.
        _s_rules: Likewise.
        _fwd: Likewise.
        method: The model's method to call, or its name.
        trainable: Which parameters count in the NTK: a function of a name such as
            "params/Dense_0/kernel", or a tree of bools that is a prefix of the parameters.

    Returns:
        The kernel function. It gives the kernel that `get` names, "nngp" or "ntk", or a named tuple
        of several; None means both.

    Example:
        >>> kernel_fn = nb.empirical_kernel_fn(lambda w, x: x @ w, trace_axes=())
        >>> kernels = kernel_fn(jnp.ones((4, 2)), jnp.ones((5, 2)), None, jnp.ones((2, 3)))
        >>> kernels.nngp.shape, kernels.ntk.shape
        ((4, 5, 3, 3), (4, 5, 3, 3))
    """
    model = Model(f, method)
    return EmpiricalKernels(model, trace_axes, diagonal_axes, vmap_axes, implementation, trainable)


def empirical_ntk_vp_fn(
    f: object,
    x1: object,
    x2: object,
    params: PyTree = None,
    *,
    method: Method = None,
    trainable: object = None,
    **apply_fn_kwargs: object,
) -> Callable[[object], PyTree]:
    """Returns the function v -> J(x1) J(x2)^T v, which never forms the NTK.

    Unlike the kernel functions, it takes no mean and includes the terms between different outputs.
    The arguments are those of `empirical_kernel_fn` and of the function that it returns.

    Returns:
        A function from a tree like `f(params, x2)` to one like `f(params, x1)`.

    Example:
        >>> x = jnp.array([[1.0, 0.0], [1.0, 2.0]])
        >>> ntk_vp_fn = nb.empirical_ntk_vp_fn(lambda w, x: x @ w, x, None, jnp.ones(2))
        >>> ntk_vp_fn(jnp.ones(2)).tolist()
        [2.0, 6.0]
    """
    network, programs = Network(Model(f, method), params, trainable), cache.ProgramCache()
    network.require_weights()
    if _takes_rows(network, x1, x2, apply_fn_kwargs, programs):
        x1, x2 = rows.stacked(x1, x2)
    network, data = arrays.copied((network, Sets(x1, x2, apply_fn_kwargs)))

    def product(network: Network, data: Sets, cotangents: object) -> object:
        network, (first, second) = sets.per_device(network, data), data.keyed()
        with full_precision():
            weights = network.weights
            outputs, pull = jax.vjp(lambda w: sets.outputs(network, w, second, data.rows), weights)
            push = methods.pushforward(
                lambda w: sets.outputs(network, w, first, data.rows), weights
            )
            return push(*pull(_like(outputs, cotangents)))

    def ntk_vp_fn(cotangents: object) -> object:
        vector = Mixed(arrays.as_examples(cotangents, "v")).tree()
        return staleness.run_compiled(programs, product, network, data, vector)

    return ntk_vp_fn


def _takes_rows(
    network: Network, x1: object, x2: object, keywords: dict[str, object], known: cache.ProgramCache
) -> bool:
    """Whether a set that is given as a list of arrays is the rows of one input."""
    x, side = (x1, 0) if call.may_be_rows(x1) else (x2, 1)
    if not call.may_be_rows(x):
        return False
    key = "rows", type(x), len(x), getattr(x[0], "shape", None), frozenset(keywords)
    if key not in known:
        stacks = Sets(*rows.stacked(x1, x2), keywords)
        own = (stacks.first, stacks.second or stacks.first)[side].tree()[1]
        known[key] = rows.are_rows(lambda x: network(network.weights, x, own, stacks.rows), x)
    return known[key]


def _like(outputs: object, cotangents: object) -> object:
    if isinstance(outputs, jax.Array):
        cotangents = arrays.as_examples(cotangents, "v", one_input=True)
    wanted, given = (jax.tree.map(lambda x: x.shape, tree) for tree in (outputs, cotangents))
    if wanted != given:
        raise ValueError(
            f"The vector must have the shapes of f(params, x2), {wanted}, not {given}."
        )
    return jax.tree.map(
        lambda y, v: compat.vary(v.astype(y.dtype), compat.varying_axes(y)), outputs, cotangents
    )


class _Empirical(KernelFunction):
    """A pytree whose leaves are the arrays that its model holds."""

    _children = ("model", "vmap_axes", "trainable")
    model: Model
    vmap_axes: Mixed
    trainable: Mixed
    trace_axes: tuple[int, ...]
    diagonal_axes: tuple[int, ...]
    implementation: NtkImplementation
    settings: Settings | None
    one_input: bool = False
    """Whether the call that this copy was made for gives its sets as lists of rows."""

    def __init__(
        self,
        model: Model,
        trace_axes: AxisOrAxes,
        diagonal_axes: AxisOrAxes,
        vmap_axes: object = None,
        implementation: NtkImplementation | int = NtkImplementation.AUTO,
        trainable: object = None,
    ) -> None:
        if implementation not in list(NtkImplementation):
            choices = ", ".join(f"{member.name} ({member.value})" for member in NtkImplementation)
            raise ValueError(
                f"implementation={implementation!r} is no `NtkImplementation`. They are {choices}."
            )
        self._set(
            model=model,
            vmap_axes=_static(vmap_axes),
            trainable=_static(trainable),
            trace_axes=axes.checked("trace_axes", trace_axes),
            diagonal_axes=axes.checked("diagonal_axes", diagonal_axes),
            implementation=NtkImplementation(implementation),
            settings=None,
        )

    @abc.abstractmethod
    def _read(self, *args: Any, **kwargs: Any) -> Problem:
        """The problem that a call with these arguments poses."""

    def _problem(
        self,
        names: tuple[str, ...],
        x1: object,
        x2: object,
        params: PyTree,
        keywords: dict[str, object],
    ) -> Problem:
        network = Network(self.model, params, self.trainable.tree())
        if "ntk" in names:
            network.require_weights()
        if self.settings is None and _takes_rows(network, x1, x2, keywords, self._programs()):
            x1, x2 = rows.stacked(x1, x2)
        return Problem(
            network=network,
            sets=Sets(x1, x2, keywords, None if self.settings is None else self.settings.rows),
            vmap_axes=self.vmap_axes,
            names=names,
            trace_axes=self.trace_axes,
            diagonal_axes=self.diagonal_axes,
            implementation=self.implementation,
        )

    def _solve(self, problem: Problem) -> dict[str, object]:
        if self.settings is not None:
            return problem.solve(self.settings)
        programs = self._programs() if problem.is_frozen else cache.ProgramCache()
        try:
            return staleness.run_compiled(
                programs, ntkbatch_empirical, problem, probe=Problem.passes
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            if compat.is_tracing():
                raise
        return jax.device_put(problem).solve_uncompiled()

    def _programs(self) -> cache.ProgramCache:
        return cache.programs_for(self, jax.tree.structure(self))

    @property
    def _takes_one_input(self) -> bool:
        return self.one_input

    def _packed(self, *args: object, **kwargs: object) -> Self:
        if not any(map(call.may_be_rows, args[:2])):
            return self
        sets = self._read(*args, **kwargs).sets
        sides = sets.first, sets.second or sets.first
        return self._replace(one_input=not any(call.may_be_rows(side.tree()[0]) for side in sides))

    def _traits(self, *args: object, **kwargs: object) -> Traits:
        return self._traits_within(None, args, kwargs)

    def _traits_within(
        self, memory_limit: int | None, args: Sequence[object], kwargs: dict[str, object]
    ) -> Traits:
        return self._read(*args, **kwargs).traits(memory_limit)

    def _configured(self, settings: Settings) -> Self:
        return self._replace(settings=settings)


def ntkbatch_empirical(problem: Problem) -> dict[str, object]:
    """Its name seals it, so that `batch` does not take its sums over outputs for couplings."""
    return problem.solve()


def _static(tree: object) -> Mixed:
    """NumPy's scalars are arrays, which would be traced."""
    return Mixed(
        jax.tree.map(lambda x: x.item() if arrays.is_array_or_shape(x) and not x.ndim else x, tree)
    )


class EmpiricalNngp(_Empirical):
    """What `empirical_nngp_fn` returns."""

    __name__ = "nngp_fn"

    def __call__(
        self, x1: object, x2: object = None, params: PyTree = None, **kwargs: object
    ) -> PyTree:
        return self._solve(self._read(x1, x2, params, **kwargs))["nngp"]

    def _read(
        self, x1: object, x2: object = None, params: PyTree = None, **kwargs: object
    ) -> Problem:
        return self._problem(("nngp",), x1, x2, params, kwargs)


class EmpiricalNtk(_Empirical):
    """What `empirical_ntk_fn` returns."""

    __name__ = "ntk_fn"

    def __call__(
        self, x1: object, x2: object = None, params: PyTree = None, **kwargs: object
    ) -> PyTree:
        return self._solve(self._read(x1, x2, params, **kwargs))["ntk"]

    def _read(
        self, x1: object, x2: object = None, params: PyTree = None, **kwargs: object
    ) -> Problem:
        return self._problem(("ntk",), x1, x2, params, kwargs)


class EmpiricalKernels(_Empirical):
    """What `empirical_kernel_fn` returns."""

    __name__ = "kernel_fn"

    def __call__(
        self,
        x1: object,
        x2: object = None,
        get: Get = None,
        params: PyTree = None,
        **kwargs: object,
    ) -> PyTree:
        kernels = self._solve(self._read(x1, x2, get, params, **kwargs))
        get = gets.canonical(get, KERNELS) or KERNELS
        if isinstance(get, str):
            return kernels[get]
        return jax.tree.map(gets.named_tuple("EmpiricalKernel", get), *map(kernels.get, get))

    def _read(
        self,
        x1: object,
        x2: object = None,
        get: Get = None,
        params: PyTree = None,
        **kwargs: object,
    ) -> Problem:
        names = gets.names_in(gets.canonical(get, KERNELS), KERNELS)
        return self._problem(tuple(sorted(names)), x1, x2, params, kwargs)
