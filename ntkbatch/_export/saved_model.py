"""An exported program as a TensorFlow SavedModel."""

import importlib
import inspect
import os
import re
from collections.abc import Sequence

import jax

from ntkbatch._core import compat, symbolic

MARKER = "saved_model.pb"


def write(
    exported: "jax.export.Exported",
    specs: Sequence[object],
    names: Sequence[str],
    path: os.PathLike[str],
) -> None:
    """The model is callable as the program is, and its serving signature takes `names`."""
    tf = importlib.import_module("tensorflow")
    jax2tf = importlib.import_module("jax.experimental.jax2tf")

    def tensor(name: str, keys: jax.tree_util.KeyPath, spec: jax.ShapeDtypeStruct) -> object:
        shape = [None if symbolic.any_in([n]) else n for n in spec.shape]
        parts = re.findall(r"\w+", jax.tree_util.keystr(keys))
        return tf.TensorSpec(shape, spec.dtype, "_".join([name, *parts]))

    signature = [
        jax.tree_util.tree_map_with_path(lambda *leaf, name=name: tensor(name, *leaf), tree)
        for name, tree in zip(names, specs, strict=True)
    ]
    converted = jax2tf.convert(
        exported.call,
        polymorphic_shapes=jax.tree.map(lambda spec: ", ".join(map(str, spec.shape)), list(specs)),
        native_serialization_platforms=exported.platforms,
        with_gradient=False,
    )

    def call(*sets: object) -> object:
        return converted(*sets)

    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    model = tf.Module()
    model.__call__ = tf.function(call, input_signature=signature, autograph=False)
    try:
        serving = model.__call__.get_concrete_function()
    except ValueError as error:
        if not isinstance(error.__context__, compat.InconclusiveDimensionOperation):
            raise
        raise ValueError(
            "A SavedModel cannot hold constraints on symbolic sizes. Drop them, or use "
            'format="jax".'
        ) from error
    tf.saved_model.save(model, os.fspath(path), signatures=serving)
