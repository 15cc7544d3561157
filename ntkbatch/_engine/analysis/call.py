"""A call's arguments, split into arrays and a hashable description of everything else."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.covariance import with_size
from ntkbatch._core.kernel import Kernel
from ntkbatch._core.traits import KernelFunction
from ntkbatch._core.types import AnyArray, Shape, TreeDef
from ntkbatch._jaxpr import staleness

# Tuples under these keywords are never (for x1, for x2) pairs, whatever their shapes.
_NEVER_SLICED = ("params", "rng")

Value = TypeVar("Value")
Flag = bool | np.bool_ | jax.Array
"""A truth value, which may be traced."""
_Side = tuple[jax.Array, jax.Array | None]
"""The covariances and the mask of one set of a `Kernel`."""


class Role(enum.IntEnum):
    """Which examples an array follows."""

    SHARED = 0
    ROWS = 1
    COLUMNS = 2
    BOTH = 3


@dataclasses.dataclass(frozen=True)
class _Static:
    kind: type  # So that 1, 1.0 and True are different keys.
    key: object
    """The value, or None for an object that may change, of which a cache keeps only the latest."""
    value: object = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: object) -> "_Static":
        try:
            hash(value)
        except TypeError:
            return cls(type(value), None, value)
        by_identity = type(value).__hash__ is object.__hash__ and not callable(value)
        return cls(type(value), None if by_identity else value, value)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that is static in a call. With the arrays, it rebuilds the call for any tile."""

    treedef: TreeDef
    statics: tuple[_Static | None, ...]
    roles: tuple[Role, ...]
    names: tuple[str | None, str | None]
    """The keywords by which x1 and x2 were passed, if they were."""
    alone: bool
    """x2 was None. The arrays of x1 then appear twice, as rows and as columns."""
    aliased: bool
    """x2 was the very object x1, which a user's function can ask."""
    half_pairs: frozenset[str]
    """Keywords given as (for x1, None)."""
    symmetric: bool
    """The columns are the very arrays that the rows are."""
    from_kernel: bool

    def arguments(
        self, operands: Sequence[object], alone: bool, on_diagonal: Flag = True
    ) -> tuple[KernelFunction | None, list[object], dict[str, object]]:
        """Our kernel function (or None) and the arguments, for one set if `alone`."""
        shared, (x1, first), (x2, second), pairwise = self._groups(operands)
        function, args, kwargs, kernel = shared
        for name in first:
            kwargs[name] = first[name], None if alone and name in self.half_pairs else second[name]
        if self.from_kernel:
            rests, nesting = jax.tree.flatten(kernel, is_leaf=is_kernel_like)
            parts = zip(rests, x1, x2, pairwise, strict=True)
            x1 = jax.tree.unflatten(nesting, [_kernel_block(*p, alone, on_diagonal) for p in parts])
        one_set = x1 if self.aliased else None
        data = x1, one_set if alone or self.from_kernel else x2
        positional = [x for x, name in zip(data, self.names, strict=True) if name is None]
        kwargs.update((name, x) for x, name in zip(data, self.names, strict=True) if name)
        return function, [*positional, *args], kwargs

    def sets(self, operands: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The arrays of x1 and of x2, without the keywords that are sliced with them."""
        _, (x1, _), (x2, _), _ = self._groups(operands)
        return jax.tree.leaves(x1), jax.tree.leaves(x2)

    def _groups(self, operands: Sequence[object]) -> Any:
        values = iter(operands)
        leaves = [next(values) if static is None else static.value for static in self.statics]
        return self.treedef.unflatten(leaves)

    def with_role(self, role: Role, values: Sequence[Value]) -> list[Value]:
        return [value for value, own in zip(values, self.roles, strict=True) if own == role]

    def kernels(self, operands: Sequence[object]) -> list[Kernel]:
        """The kernels that were given as input, if any were."""
        if not self.from_kernel:
            return []
        _, args, kwargs = self.arguments(operands, self.alone)
        return kernels_in(args[0] if self.names[0] is None else kwargs[self.names[0]])

    def static_values(self) -> list[object]:
        return [static.value for static in self.statics if static is not None]

    def has_objects_of(self, other: "Form") -> bool:
        """Whether an equal form also has the same objects where its key leaves them out."""
        pairs = zip(self.statics, other.statics, strict=True)
        return all(a.value is b.value for a, b in pairs if a and b and a.key is None)


class Call(NamedTuple):
    form: Form
    operands: list[Any]
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    """With `args`, the arguments after x1 and x2 as they were given."""
    ambiguous: bool = False
    """Whether a set that was taken for several inputs may be the rows of one."""

    def key(self) -> Hashable | None:
        """Equal for calls that can share a job. None if a part of it cannot be hashed."""
        types = tuple(map(_type_key, self.operands))
        key = self.form, types
        try:
            hash(key)
        except TypeError:
            return None
        return key

    def static_parts(self) -> list[object]:
        """All that a trace of the call reads besides its operands."""
        own = isinstance(self.function, KernelFunction)
        function = jax.tree.structure(self.function) if own else self.function
        return staleness.static_parts([function, self.form.treedef, self.form.static_values()])

    def is_pinned(self) -> bool:
        """Whether some operand is committed to a single device."""
        return any(
            type(operand) is not float
            and isinstance(operand, jax.Array)
            and not isinstance(operand, jax.core.Tracer)
            and operand.committed
            and len(operand.sharding.device_set) == 1
            for operand in self.operands
        )


def _type_key(operand: object) -> object:
    if type(operand) is float:
        return float
    if isinstance(operand, jax.core.Tracer):
        return operand.aval
    if isinstance(operand, jax.Array):
        return operand.shape, operand.dtype, getattr(operand, "weak_type", False)
    return getattr(operand, "shape", None), getattr(operand, "dtype", type(operand))


def split(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    data_names: Callable[[], tuple[str, str]],
    as_rows: bool = False,
) -> Call:
    """Sorts the arguments by role. `data_names` gives the function's own names for x1 and x2.

    With `as_rows`, a list of arrays is the rows of one input to a user's function.
    """
    kwargs = dict(kwargs)
    (x1, x2), names = _take_data(args, kwargs, data_names)
    x2 = arrays.second_set(x2)
    own = kernel = pairwise = None
    if isinstance(function, KernelFunction):
        own, names = function._packed(x1, x2, *args[2:], **kwargs), (None, None)
        as_rows = function._takes_one_input or own._takes_one_input
    given, aliased = dict(kwargs), own is None and x2 is x1
    ambiguous = own is None and not as_rows and (may_be_rows(x1) or may_be_rows(x2))
    if kernels := kernels_in(whole := x1):
        if x2 is not None:
            raise ValueError("A Kernel already holds both sets of examples, so `x2` must be None.")
        alone = kernels[0].cov2 is None
        rests, x1, x2, pairwise = map(list, zip(*map(_kernel_parts, kernels), strict=True))
        kernel = jax.tree.unflatten(jax.tree.structure(whole, is_leaf=is_kernel_like), rests)
    else:
        alone = x2 is None
        x1 = arrays.as_examples(x1, "x1", as_rows)
        x2 = x1 if alone or aliased else arrays.as_examples(x2, "x2", as_rows)
    pairs: dict[str, Any] = {
        name: kwargs.pop(name)
        for name, value in list(kwargs.items())
        if is_pair(name, value, x1, x2, alone)
    }
    if own is not None and kernel is None:
        x1, x2 = [own._examples(x1)] * 2 if x2 is x1 else map(own._examples, (x1, x2))
    half_pairs = frozenset(name for name, pair in pairs.items() if pair[1] is None)
    first = {name: arrays.as_examples(pair[0], name) for name, pair in pairs.items()}
    second = {
        name: first[name] if b is None or b is a else arrays.as_examples(b, name)
        for name, (a, b) in pairs.items()
    }
    groups = ((own, tuple(args[2:]), kwargs, kernel), (x1, first), (x2, second), pairwise)
    treedef: TreeDef
    leaves, treedef = jax.tree.flatten(groups)
    sizes = [child.num_leaves for child in treedef.children()]
    hyperparameters = treedef.children()[0].children()[0].num_leaves
    all_roles = [role for role, size in zip(Role, sizes, strict=True) for _ in range(size)]
    operands, roles = leaves[:hyperparameters], all_roles[:hyperparameters]
    statics: list[_Static | None] = [None] * hyperparameters
    for leaf, role in zip(leaves[hyperparameters:], all_roles[hyperparameters:], strict=True):
        statics.append(None if arrays.is_array_or_shape(leaf) else _Static.of(leaf))
        if statics[-1] is None:
            operands.append(as_operand(leaf))
            roles.append(role)
    symmetric = alone and kernel is None and all(first[name] is second[name] for name in first)
    form = Form(
        treedef,
        tuple(statics),
        tuple(roles),
        names,
        alone,
        aliased,
        half_pairs,
        symmetric,
        kernel is not None,
    )
    return Call(form, operands, function, tuple(args[2:]), given, ambiguous)


def may_be_rows(x: object) -> TypeGuard[Sequence[object]]:
    """Whether `x` is a list of arrays of one shape, or a tuple of vectors."""
    if (
        type(x) not in (list, tuple)
        or not isinstance(x, Sequence)
        or not all(map(arrays.is_array, x))
    ):
        return False
    shapes = {getattr(item, "shape", None) for item in x}
    return len(shapes) == 1 and (type(x) is list or np.ndim(x[0]) < 2)


def as_operand(leaf: object) -> AnyArray:
    """An array among the arguments, such as a data frame, as numbers. A stored one is not read."""
    array = arrays.as_array(leaf)
    return arrays.as_data(array, "argument") if array.dtype == object else array


def _take_data(
    args: Sequence[object], kwargs: dict[str, object], data_names: Callable[[], tuple[str, str]]
) -> tuple[tuple[object, object], tuple[str | None, str | None]]:
    if len(args) >= 2:
        data, names = (args[0], args[1]), (None, None)
    else:
        own1, own2 = data_names()
        name1 = None if args else next((n for n in ("x1", own1) if n in kwargs), "")
        name2 = next((n for n in ("x2", own2) if n in kwargs), None)
        x1 = args[0] if name1 is None else kwargs.pop(name1, None)
        data = x1, kwargs.pop(name2) if name2 else None
        names = (name1 and own1, own2 if name1 or name2 else None)  # type: ignore[assignment]
    if data[0] is None:
        raise TypeError("The batched function needs its first set of examples, `x1`.")
    return data, names


def is_pair(name: str, value: Any, x1: object, x2: object, alone: bool) -> bool:
    """Whether a keyword is given as (for x1, for x2), with a row for each example."""

    def follows(part: object, x: object) -> bool:
        leaves = jax.tree.leaves(part)
        return (
            bool(leaves)
            and all(arrays.is_array_or_shape(leaf) and np.ndim(leaf) for leaf in leaves)
            and {np.shape(leaf)[:1] for leaf in leaves} == {x.shape[:1] for x in jax.tree.leaves(x)}
        )

    return (
        name not in _NEVER_SLICED
        and type(value) in (tuple, list)
        and len(value) == 2
        and follows(value[0], x1)
        and (follows(value[1], x2) or (alone and value[1] is None))
    )


def is_kernel_like(value: object) -> TypeGuard[Kernel]:
    """Whether `value` is our `Kernel`, or that of neural-tangents."""
    return all(hasattr(value, name) for name in ("nngp", "cov1", "x1_is_x2", "replace"))


def kernels_in(tree: object) -> list[Kernel]:
    """The leaves of `tree` if they are all kernels, or else nothing."""
    first = tree
    while isinstance(first, list | tuple) and first:  # Without walking a long list of numbers.
        first = first[0]
    leaves = jax.tree.leaves(tree, is_leaf=is_kernel_like) if is_kernel_like(first) else []
    return leaves if all(map(is_kernel_like, leaves)) else []


def _kernel_parts(kernel: Kernel) -> tuple[Kernel, _Side, _Side, dict[str, jax.Array]]:
    """The fields that follow no example, then those that follow rows, columns and both."""
    rows = kernel.cov1, kernel.mask1
    columns = rows if kernel.cov2 is None else (kernel.cov2, kernel.mask2)
    pairwise = {
        name: getattr(kernel, name) for name in ("nngp", "ntk") if np.ndim(getattr(kernel, name))
    }
    rest = kernel.replace(**dict.fromkeys(("cov1", "cov2", "mask1", "mask2", *pairwise)))
    return rest, rows, columns, pairwise


def _kernel_block(
    rest: Kernel,
    rows: _Side,
    columns: _Side,
    pairwise: dict[str, jax.Array],
    alone: bool,
    on_diagonal: Flag,
) -> Kernel:
    kernel = resized(rest, rows[0].shape[0], columns[0].shape[0])
    cov2, mask2 = (None, None) if alone else columns
    if on_diagonal is not True and rest.x1_is_x2 is not None:
        kernel = kernel.replace(x1_is_x2=rest.x1_is_x2 & on_diagonal)
    return kernel.replace(cov1=rows[0], mask1=rows[1], cov2=cov2, mask2=mask2, **pairwise)


def resized(kernel: Kernel, n1: int, n2: int) -> Kernel:
    """`kernel` with other numbers of examples in its static shapes."""

    def shape(old: Shape | None, count: int) -> Shape | None:
        if old is None or kernel.batch_axis is None:
            return old
        return with_size(old, kernel.batch_axis, count)

    return kernel.replace(shape1=shape(kernel.shape1, n1), shape2=shape(kernel.shape2, n2))
