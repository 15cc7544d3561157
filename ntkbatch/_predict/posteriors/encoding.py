"""Networks and trees of arrays as JSON, with the arrays set aside.

A layer is written as its public name and its constructor's arguments, so a file does not depend on
how a release stores them.
"""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import jax
import numpy as np

from ntkbatch import stax
from ntkbatch._core import arrays
from ntkbatch._core.arguments import Constant
from ntkbatch._network.layer import Layer
from ntkbatch._predict.numerics import precision

_ENUMS: dict[str, type[Enum]] = {"precision": jax.lax.Precision, "resize": jax.image.ResizeMethod}


class NotData(Exception):
    """The value holds code, or an object that has no stored form."""


def encode(value: object, members: list[np.ndarray]) -> object:
    """Appends the arrays to `members`. All that is not a JSON scalar is {kind: content}."""

    def each(values: Iterable[object]) -> list[object]:
        return [encode(item, members) for item in values]

    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if np.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Layer):
        return {"layer": _encode_layer(value, members)}
    if isinstance(value, precision.Double):
        return encode(precision.joined(value), members)
    if isinstance(value, Constant):
        return encode(value.value, members)
    if arrays.is_array(value):
        array = arrays.as_array(value)
        if not isinstance(array.dtype, np.dtype):
            raise NotData
        array = np.asarray(arrays.in_memory(array))
        # NumPy's format lacks bfloat16 and its kin, all of which float32 holds exactly.
        is_native = array.dtype.kind in "biuf"
        members.append(array if is_native else array.astype(np.float32))
        index = len(members) - 1
        return {"array": index} if is_native else {"narrow": [index, array.dtype.name]}
    if type(value) is list or type(value) is tuple:
        return {type(value).__name__: each(value)}
    if type(value) is dict:
        return {"dict": [each(item) for item in value.items()]}
    if isinstance(value, slice):
        return {"slice": each((value.start, value.stop, value.step))}
    if value is ...:
        return {"ellipsis": None}
    for kind, options in _ENUMS.items():
        if isinstance(value, options):
            return {kind: value.name}
    raise NotData


def _encode_layer(layer: Layer, members: list[np.ndarray]) -> dict[str, object]:
    name = type(layer).__name__
    if getattr(stax, name, None) is not type(layer):
        raise NotData
    args, keywords = [], {}
    for key, parameter in inspect.signature(type(layer)).parameters.items():
        value = getattr(layer, key)
        if isinstance(value, jax.Array) and not value.ndim:
            value = float(value)
        if parameter.kind is parameter.VAR_POSITIONAL:
            args = [encode(item, members) for item in value]
        elif not (callable(value) and value is parameter.default):
            keywords[key] = encode(value, members)
    return {"name": name, "args": args, "keywords": keywords}


def decode(entry: object, members: Mapping[int, np.ndarray]) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((kind, content),) = entry.items()

    def each(entries: Iterable[object]) -> list[Any]:
        return [decode(item, members) for item in entries]

    match kind:
        case "layer":
            return _decode_layer(content, members)
        case "array":
            return members[content]
        case "narrow":
            return members[content[0]].astype(np.dtype(content[1]))
        case "float":
            return float(content)
        case "list":
            return each(content)
        case "tuple":
            return tuple(each(content))
        case "dict":
            return dict(map(each, content))
        case "slice":
            return slice(*each(content))
        case "ellipsis":
            return ...
    return getattr(_ENUMS[kind], content)


def _decode_layer(content: dict[str, Any], members: Mapping[int, np.ndarray]) -> Layer:
    kind = getattr(stax, content["name"], None)
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise ValueError(f"it has a layer {content['name']!r}, which this release lacks")
    args = [decode(item, members) for item in content["args"]]
    keywords = {key: decode(item, members) for key, item in content["keywords"].items()}
    with warnings.catch_warnings():  # Whoever built the network has seen them.
        warnings.simplefilter("ignore")
        return kind(*args, **keywords)
