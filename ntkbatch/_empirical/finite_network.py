"""A model at given parameters, with those that count set apart from those held fixed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core.node import Node
from ntkbatch._core.types import PyTree
from ntkbatch._empirical import mixed
from ntkbatch._empirical.mixed import Mixed
from ntkbatch._empirical.models import Caller, Model, library_class
from ntkbatch._network.masks import unmask_fn

_NAMES_SHOWN = 6


class Network(Node):
    """`network(network.weights, x, keywords)` gives the model's outputs."""

    _children = ("params",)
    params: Mixed
    caller: Caller
    counted: tuple[int, ...]
    """The positions in `params.arrays` of the arrays that count."""

    def __init__(self, model: Model, params: object, trainable: object = None) -> None:
        caller, own = model.read()
        tree = _floats_as_arrays(caller.complete(params, own.tree()))
        mixed_params = Mixed(tree)
        described = mixed_params.of_arrays(caller.describe(tree))
        names = {
            index: name
            for index, (name, counts) in enumerate(described)
            if counts and jnp.issubdtype(mixed_params.arrays[index].dtype, jnp.inexact)
        }
        counted = tuple(names) if trainable is None else _chosen(trainable, names, mixed_params)
        for index in counted:
            if jnp.issubdtype(mixed_params.arrays[index].dtype, jnp.complexfloating):
                raise TypeError(
                    f"The parameter {names[index]!r} is complex. Store its real and imaginary "
                    "parts as two real arrays."
                )
        self._set(params=mixed_params, caller=caller, counted=counted)

    @property
    def weights(self) -> list[jax.Array]:
        return [self.params.arrays[index] for index in self.counted]

    def require_weights(self) -> None:
        """A network without parameters has an NTK of zero, but one whose `params` hide them not."""
        if self.params.rest and not self.counted:
            leaves = jax.tree.leaves(self.params.tree())
            kinds = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves})
            raise ValueError(
                f"Nothing in `params` counts in the NTK: its leaves are {', '.join(kinds)}. It "
                "must be a pytree with floating-point arrays that are trainable."
            )

    def __call__(
        self,
        weights: Sequence[jax.Array],
        x: object,
        keywords: dict[str, object],
        rows: frozenset[str] = frozenset(),
    ) -> PyTree:
        values = list(self.params.arrays)
        for index, weight in zip(self.counted, weights, strict=True):
            values[index] = weight
        outputs = unmask_fn(self.caller)(self.params.holding(values).tree(), x, keywords, rows)
        return jax.tree.map(jnp.asarray, outputs)


def _floats_as_arrays(tree: object) -> object:
    """A Python float is a parameter, as for `jax.grad`. In an Equinox module it is a setting."""
    module = library_class("equinox", "Module")
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if type(leaf) is float else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, module),
    )


def _chosen(trainable: object, names: dict[int, str], params: Mixed) -> tuple[int, ...]:
    flags = jax.tree.leaves(trainable)
    if flags and all(isinstance(flag, bool | np.bool_) for flag in flags):
        try:
            mask = params.of_arrays(mixed.spread(trainable, params.tree()))
        except ValueError as error:
            raise ValueError(f"`trainable` is not a prefix of the parameters: {error}") from None
        counted = tuple(index for index in names if mask[index])
    elif callable(trainable):
        counted = tuple(index for index, name in names.items() if trainable(name))
    else:
        raise TypeError(
            "`trainable` must be a function from a parameter's name to a bool, or a tree of "
            f"bools, not {trainable!r}."
        )
    if not counted:
        shown = ", ".join(map(repr, list(names.values())[:_NAMES_SHOWN]))
        more = " and more" * (len(names) > _NAMES_SHOWN)
        raise ValueError(f"`trainable` chooses no parameter. Their names are {shown}{more}.")
    return counted
