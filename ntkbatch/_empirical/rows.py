"""Tells a list of examples from a list of inputs, for a network that may take either."""

from collections.abc import Callable

import jax

from ntkbatch._core import arrays
from ntkbatch._core.types import Shape
from ntkbatch._engine.jobs import transfer


def stacked(x1: object, x2: object) -> tuple[object, object]:
    """Both sets, each as one array."""
    first = arrays.as_examples(x1, "x1", one_input=True)
    x2 = arrays.second_set(x2)
    return first, None if x2 is None else arrays.as_examples(x2, "x2", one_input=True)


def are_rows(f: Callable[[object], object], x: object) -> bool:
    """Whether `x`, which `call.may_be_rows`, is the rows of one input of `f`.

    It is if `f` takes the stack, and either refuses the list or gives an output for each item.
    """
    assert isinstance(x, list | tuple)
    row, count = transfer.describe(arrays.as_array(x[0])), len(x)

    def shapes(x: object) -> list[Shape] | None:
        try:
            return [y.shape for y in jax.tree.leaves(jax.eval_shape(lambda x: f(x), x))]
        except Exception:
            return None

    stacked = shapes(jax.ShapeDtypeStruct((count, *row.shape), row.dtype))
    if stacked is None:
        return False
    listed = shapes(type(x)([row.spec()] * count))
    if listed is None:
        return True
    longer = shapes(type(x)([row.spec()] * (count + 1)))
    leads = all(shape[:1] == (count,) for shape in stacked)
    return leads and listed == stacked and longer == [(count + 1, *shape[1:]) for shape in stacked]
