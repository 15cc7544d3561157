"""Networks and trees of arrays in one file: a NumPy archive, with a JSON record of all but arrays.

A layer is written as its public name and its constructor's arguments, so a file does not depend on
how a release stores them.
"""

import inspect
import json
import pathlib
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import jax
import numpy as np

from ntkbatch import stax
from ntkbatch._core import arrays
from ntkbatch._core.arguments import Constant
from ntkbatch._core.node import Node
from ntkbatch._network.layer import Layer
from ntkbatch._runtime import files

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
    if isinstance(value, Node) and hasattr(value, "_stored"):  # It stands for an array.
        return encode(value._stored(), members)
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


def write(
    target: pathlib.Path, name: str, record: Mapping[str, object], members: list[np.ndarray]
) -> None:
    """Stores a record of encoded values under this name, and the arrays that they refer to."""
    arrays: dict[str, Any] = {str(index): array for index, array in enumerate(members)}
    arrays[name] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    with files.replacing(target) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read(
    path: pathlib.Path,
    name: str,
    newest: int,
    what: str,
    remedy: str,
    prepared: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> dict[str, Any]:
    """The record of this name with its values decoded, if its format is no later than `newest`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Before NumPy believes a header, and allocates what that says.
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
                members = {
                    item.removesuffix(".npy"): _member(archive, item) for item in archive.namelist()
                }
            record = json.loads(members.pop(name).tobytes())
            if (version := record["format"]) in range(1, newest + 1):
                arrays = {int(index): array for index, array in members.items()}
                return {key: decode(entry, arrays) for key, entry in prepared(record).items()}
        except MemoryError:  # The checksums held, so the arrays truly are that large.
            raise
        except Exception as error:  # Each decompressor and parser has its own.
            raise ValueError(
                f"{path} is damaged, or is not a saved {what} ({type(error).__name__}: "
                f"{error}). Restore it from a copy, or {remedy}."
            ) from error
    raise ValueError(
        f"{path} has format {version}, and this version of ntkbatch reads up to {newest}. "
        "Upgrade ntkbatch."
    )


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
