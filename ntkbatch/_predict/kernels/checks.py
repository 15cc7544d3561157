"""The sets of examples that a user gives a predictor, checked. `name` is the argument's."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.traits import takes_one_input
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.numerics import placement
from ntkbatch._predict.tracing import reports


def training_inputs(x: object, name: str, function: object, labels: int) -> PyTree:
    """`x` as arrays, for the kernel `function` and so many `labels`."""
    one_input = takes_one_input(function) or _has_row_per_label(x, labels)
    x = arrays.as_examples(x, name, one_input)
    if not all(leaf.ndim for leaf in jax.tree.leaves(x) or [np.zeros(())]):
        raise ValueError(f"`{name}` must be an array with an axis of examples.")
    return x


def test_set(
    x: object,
    keywords: Mapping[str, object],
    name: str,
    train: ExampleSet,
    shared: Mapping[str, Any],
    is_network: bool,
) -> ExampleSet:
    """New inputs, whose `keywords` must agree with the pairs of `train` and with those `shared`."""
    x = arrays.as_examples(x, name, one_input=arrays.is_array(train.x))
    keywords = dict(keywords)
    if unknown := sorted(keywords.keys() - {*shared, *train.paired}):
        raise KeyError(f"The keywords {unknown} were not given with the training set.")
    paired, rng = ExampleSet.taken_from(x, keywords).paired, keywords.pop("rng", None)
    missing = sorted(train.paired.keys() - paired.keys())
    if missing and not _are_same(x, train.x, if_traced=False):
        raise ValueError(
            f"`{missing[0]}` was given for the training set, so give it for `{name}` too, as "
            f"`{missing[0]}=(for_test, for_test)`, with a row for each example."
        )
    for key, value in keywords.items():
        if not _are_same(value, shared.get(key)):
            raise ValueError(
                f"`{key}` differs from the one that was given with the training set. Both "
                "sets need the same kernel, so leave it out here."
            )
    if is_network or (not isinstance(rng, tuple) and _are_same(rng, shared.get("rng"))):
        rng = None
    x, paired = jax.tree.map(placement.in_one_piece, (x, paired))
    examples = ExampleSet(x, train.paired | paired, rng)
    if not arrays.is_traced(examples):  # A check would keep the program from being exported.
        require_finite(examples, shared, name)
    return examples


def require_finite(examples: ExampleSet, shared: Mapping[str, Any], name: str) -> None:
    """Unless the `shared` keywords mask by a constant that may itself be non-finite."""
    mask = shared.get("mask_constant")
    if mask is None or (not arrays.is_traced(mask) and np.isfinite(mask)):
        reports.require_finite(examples.x, f"`{name}`")


def _has_row_per_label(x: object, count: int) -> bool:
    """Whether `x` is a list with an entry for each of `count` labels, and not several inputs."""
    if not isinstance(x, list | tuple) or len(x) != count or not all(map(arrays.is_array, x)):
        return False
    return any(np.ndim(entry) < 2 or np.shape(entry)[0] != count for entry in x)


def _are_same(first: object, second: object, if_traced: bool = True) -> bool:
    """Whether two trees of arrays are equal."""

    def same(a: AnyArray, b: AnyArray) -> bool:
        if a is b or arrays.is_traced((a, b)):
            return a is b or if_traced
        if isinstance(a, jax.Array) and not isinstance(a.dtype, np.dtype):
            return bool((a == b).all())
        return np.array_equal(a, b) or bool(np.all(a != a) and np.all(b != b))

    structure: TreeDef = jax.tree.structure(first)
    return structure == jax.tree.structure(second) and jax.tree.all(
        jax.tree.map(same, first, second)
    )
