"""A posterior as one file: a NumPy archive of arrays, one of which is a JSON record of the rest."""

import contextlib
import json
import os
import pathlib
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ntkbatch._export import files
from ntkbatch._predict import encoding, precision, reports
from ntkbatch._predict.posterior import KERNEL_OF, Posterior, Solution, posterior
from ntkbatch._predict.precision import Double
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers.conjugate_gradients import Stop
from ntkbatch._predict.source import Source, batched_with

FORMAT = 1
_RECORD = "ntkbatch_posterior"
_SAMPLES, _SAMPLE_TOLERANCE = 4, 1e-4
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, IndexError, TypeError, ValueError)


def save(fitted: Posterior, path: str | os.PathLike[str]) -> None:
    if reports.is_traced(fitted):
        raise ValueError("A posterior cannot be saved under `jit`, `vmap` or `grad`. Return it.")
    if len(fitted._solution.weights.shape) != 2:
        raise ValueError(
            "This posterior is a stack of several, as `vmap` returns. Save one at a time: "
            "`jax.tree.map(lambda leaf: leaf[i], posterior)`."
        )
    target, source, found = files.checked(path, None), fitted._source, list[np.ndarray]()

    def data(value: Any) -> Any:
        return encoding.encode(_joined(value), found)

    def if_data(value: Any) -> list[Any]:
        count = len(found)
        with contextlib.suppress(encoding.NotData):
            return [encoding.encode(value, found)]
        del found[count:]
        return []

    keywords = source.keywords | {name: (rows, None) for name, rows in source.train.paired.items()}
    if source.is_stax:  # These choose how a kernel is computed, not which kernel it is.
        keywords = {k: v for k, v in keywords.items() if k not in ("backend", "compute_dtype")}
    stored = {name: if_data(value) for name, value in keywords.items()}
    network = if_data(source.ours.layer) if source.is_stax else []
    try:
        inputs = data(source.train.x)
    except encoding.NotData:
        raise TypeError(
            "To be saved, `x` must be arrays in plain lists, tuples or dicts."
        ) from None
    complete = bool(network) and all(stored.values())
    record = {
        "format": FORMAT,
        "network": network[0] if network else None,
        "keywords": {name: entry[0] for name, entry in stored.items() if entry},
        "omitted": [name for name, entry in stored.items() if not entry],
        "samples": None if complete else data(_samples(source, fitted.get)),
        "x": inputs,
        "get": fitted.get,
        "label_shape": fitted._label_shape,
        "reason": fitted.reason,
        "diag_reg": data(fitted._ridge.diag_reg),
        "diag_reg_absolute_scale": fitted._ridge.absolute,
        "noise": data(fitted._ridge.noise),
        **fitted._stop._asdict(),
        **{name: data(value) for name, value in fitted._solution._asdict().items()},
    }
    members: dict[str, Any] = {str(index): array for index, array in enumerate(found)}
    members[_RECORD] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    with files.replacing(target) as draft, draft.open("wb") as file:
        np.savez(file, **members)


def _joined(value: Any) -> Any:
    if isinstance(value, Double):
        return np.asarray(value.high, np.float64) + np.asarray(value.low)
    return value


def _samples(source: Source, get: str | None) -> np.ndarray:
    """A few entries of the kernel, which stand for code that cannot be stored."""
    index = np.linspace(0, source.count - 1, _SAMPLES).astype(int)
    local, name = source.with_options(mesh=None, device_count=1), KERNEL_OF[get]
    return np.asarray(local.kernels((name,), source.train.take(index, source.axis), None)[name])


def load(
    path: str | os.PathLike[str],
    kernel_fn: Callable[..., Any] | None = None,
    *,
    memory_limit: int | float | str | None = None,
    mesh: jax.sharding.Mesh | None = None,
    progress: bool | str = "auto",
    **keywords: Any,
) -> Posterior:
    """Reads what `Posterior.save` wrote. Nothing in the file is run as code.

    Args:
        path: The file.
        kernel_fn: Needed only if the kernel was computed by code of your own, which a file
            cannot hold. It is checked against a few stored entries of the kernel.
        memory_limit: As for `fit`.
        mesh: As for `fit`.
        progress: As for `fit`.
        **keywords: Those of `kernel_fn` that the file could not hold, such as a model's `params`
            in a class of its own.

    Raises:
        ValueError: If the file is damaged, is something else, or is from a later release.
    """
    path = pathlib.Path(path).expanduser()
    record = _read(path)
    own = record["network"] and record["network"].kernel_fn
    missing = [name for name in record["omitted"] if name not in keywords]
    if missing or (own is None and kernel_fn is None):
        needed = ["kernel_fn"] * (own is None) + missing
        raise ValueError(
            f"{path} was fitted with code or objects that a file cannot hold. Pass them again: "
            f"`load(path, {', '.join(f'{name}=...' for name in needed)})`."
        )
    batched = batched_with(kernel_fn or own, memory_limit, mesh, None, progress)
    source = Source(batched, record["x"], record["keywords"] | keywords, "x")
    if kernel_fn is not None or keywords:
        expected = record["samples"]
        if expected is None:
            expected = _samples(Source(own, record["x"], record["keywords"], "x"), record["get"])
        error = np.abs(_samples(source, record["get"]) - expected).max()
        if not error <= _SAMPLE_TOLERANCE * np.abs(expected).max():
            raise ValueError(
                f"{path} was fitted with another kernel than `kernel_fn` and its keywords give. "
                "Pass the same function, with the same hyperparameters."
            )
    values = (record[name] for name in Solution._fields)
    solution = Solution(*(_on_device(value) for value in values))
    regularizer = Ridge(
        record["diag_reg"], record["diag_reg_absolute_scale"], record["noise"], source.count
    )
    return posterior(
        source.replace(wide=isinstance(solution.weights, Double)),
        regularizer,
        solution,
        record["get"],
        tuple(record["label_shape"]),
        Stop(record["tolerance"], record["max_passes"]),
        record["reason"],
    )


def _on_device(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return precision.held(value) if value.ndim else jax.numpy.asarray(value)


def _read(path: pathlib.Path) -> dict[str, Any]:
    """The record with its values decoded. The archive's checksums cover every byte of them."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {
                    name.removesuffix(".npy"): _member(archive, name) for name in archive.namelist()
                }
            record = json.loads(members.pop(_RECORD).tobytes())
            if (version := record["format"]) == FORMAT:
                found = {int(name): array for name, array in members.items()}
                record["keywords"] = {"dict": [list(item) for item in record["keywords"].items()]}
                return {name: encoding.decode(entry, found) for name, entry in record.items()}
        except (*_DAMAGE, OSError, RuntimeError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a saved posterior ({type(error).__name__}: "
                f"{error}). Restore it from a copy, or fit again."
            ) from error
    raise ValueError(
        f"{path} has format {version}, and this version of ntkbatch reads format {FORMAT}. "
        "Upgrade ntkbatch."
    )


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The checksum is compared only at the member's end.
            raise ValueError(f"{name} is longer than its array")
    return array
