"""A posterior as one file: a NumPy archive of arrays, one of which is a JSON record of the rest."""

import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ntkbatch import _storage
from ntkbatch._core.arrays import is_traced
from ntkbatch._engine.batch import tiler_of
from ntkbatch._engine.tiler import Tiler
from ntkbatch._features.feature_map import FeatureMap
from ntkbatch._predict.kernels.feature_stream import FeatureOptions
from ntkbatch._predict.kernels.source import Source
from ntkbatch._predict.linalg.iteration import Stop
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double
from ntkbatch._predict.regression import KERNEL_OF, Regression
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers.protocol import Solver
from ntkbatch._predict.solvers.table import SOLVERS
from ntkbatch._runtime import files

FORMAT = 2
"""Format 1 lacks the labels, `y`, and the `drift` of a posterior that has been updated."""
_RECORD = "ntkbatch_posterior"
_ALWAYS_THERE = ("lower", "log_likelihood", "residual", "passes")
"""A file has these keys whichever solver ran."""
_SAMPLES, _SAMPLE_TOLERANCE = 4, 1e-4


def fields_of(regression: Regression, solver: Solver, reason: str) -> dict[str, object]:
    """A posterior but for its kernel function, under the names that files and pickles keep."""
    features = regression.features
    return {
        "x": regression.source.train.x,
        "get": regression.get,
        "label_shape": regression.label_shape,
        "diag_reg": regression.ridge.diag_reg,
        "diag_reg_absolute_scale": regression.ridge.absolute,
        "noise": regression.ridge.noise,
        **regression.stop._asdict(),
        "solver": solver.name,
        "reason": reason,
        **({"rank": features.rank, "key": features.key} if features else {}),
        **solver.arrays(),
    }


def from_fields(source: Source, fields: Mapping[str, Any]) -> tuple[Regression, Solver, str]:
    """The inverse of `fields_of`. It checks no array, since they may be stacks from `vmap`."""
    solver = SOLVERS[fields["solver"]](**fields)
    regression = Regression(
        source.replace(wide=isinstance(solver.weights, Double)),
        Ridge(fields["diag_reg"], fields["diag_reg_absolute_scale"], fields["noise"]),
        fields["get"],
        tuple(fields["label_shape"]),
        Stop(fields["tolerance"], fields["max_passes"]),
        FeatureOptions(fields["rank"], fields["key"], False) if "rank" in fields else None,
    )
    return regression, solver, fields["reason"]


def write(
    path: str | os.PathLike[str], regression: Regression, solver: Solver, reason: str
) -> None:
    if is_traced((regression, solver)):
        raise ValueError("A posterior cannot be saved under `jit`, `vmap` or `grad`. Return it.")
    if len(solver.weights.shape) != 2:
        raise ValueError(
            "This posterior is a stack of several, as `vmap` returns. Save one at a time: "
            "`jax.tree.map(lambda leaf: leaf[i], posterior)`."
        )
    target, source, members = files.checked(path, None), regression.source, list[np.ndarray]()

    def encoded(values: Mapping[str, object]) -> dict[str, object]:
        """Those that are data."""
        entries = {}
        for name, value in values.items():
            count = len(members)
            try:
                entries[name] = _storage.encode(value, members)
            except _storage.NotData:
                del members[count:]
        return entries

    keywords = source.train_keywords
    if source.network is not None:  # These choose how a kernel is computed, not which it is.
        keywords = {k: v for k, v in keywords.items() if k not in ("backend", "compute_dtype")}
    stored = encoded(keywords)
    fields = fields_of(regression, solver, reason)
    if solver.feature_map is not None:
        fields["feature_map"] = solver.feature_map._fields()
    record = encoded({"network": source.network} | fields)
    if "x" not in record:
        raise TypeError("To be saved, `x` must be arrays in plain lists, tuples or dicts.")
    omitted = [name for name in keywords if name not in stored]
    if omitted or record.get("network") is None:
        record |= encoded({"samples": _samples(source, regression.get)})
    record = dict.fromkeys(("network", "samples", *_ALWAYS_THERE)) | record
    record |= {"format": FORMAT, "keywords": stored, "omitted": omitted}
    _storage.write(target, _RECORD, record, members)


def read(
    path: pathlib.Path,
    kernel_fn: Callable[..., object] | None,
    keywords: dict[str, object],
    tiler: Callable[[Callable[..., object]], Tiler],
) -> tuple[Regression, Solver, str]:
    """`kernel_fn` and `keywords` are what the user gave again. `tiler` adds the options."""
    record = _record(path)
    saved = record["network"] and record["network"].kernel_fn
    missing = ["kernel_fn"] * (saved is None and kernel_fn is None)
    if missing := missing + [name for name in record["omitted"] if name not in keywords]:
        raise ValueError(
            f"{path} was fitted with code or objects that a file cannot hold. Pass them again: "
            f"`load(path, {', '.join(f'{name}=...' for name in missing)})`."
        )
    x, get = record["x"], record["get"]
    source = Source(tiler(kernel_fn or saved), x, record["keywords"] | keywords)
    if kernel_fn is not None or keywords:
        expected = record["samples"]
        if expected is None:
            expected = _samples(Source(tiler_of(saved), x, record["keywords"]), get)
        error = np.abs(_samples(source, get) - expected).max()
        if not error <= _SAMPLE_TOLERANCE * np.abs(expected).max():
            raise ValueError(
                f"{path} was fitted with another kernel than `kernel_fn` and its keywords give. "
                "Pass the same function, with the same hyperparameters."
            )
    for name, value in record.items():
        if isinstance(value, np.ndarray) and name not in ("x", "samples"):
            precise = value.ndim or name in ("diag_reg", "noise")
            record[name] = precision.as_floats(value, name) if precise else jnp.asarray(value)
    record.setdefault("solver", "cg" if record["lower"] is None else "cholesky")  # As in 0.1.0.
    if record["solver"] not in SOLVERS:
        raise ValueError(f"{path} is from the solver {record['solver']!r}. Upgrade ntkbatch.")
    if "feature_map" in record:
        made = record["feature_map"], source.tiler.function, source.options.memory_limit
        record["feature_map"] = FeatureMap._from_fields(*made)
        record["lower"] = tuple(precision.as_floats(row, "lower") for row in record["lower"])
    return from_fields(source, record)


def _samples(source: Source, get: str | None) -> np.ndarray:
    """A few entries of the kernel, which stand for code that cannot be stored."""
    index = np.linspace(0, source.count - 1, _SAMPLES).astype(int)
    local, name = source.with_options(mesh=None, device_count=1), KERNEL_OF[get]
    return np.asarray(local.kernels((name,), source.train.take(index, source.axis), None)[name])


def _record(path: pathlib.Path) -> dict[str, Any]:
    """The record with its values decoded."""

    def prepared(record: dict[str, Any]) -> dict[str, Any]:
        return record | {"keywords": {"dict": [list(item) for item in record["keywords"].items()]}}

    return _storage.read(path, _RECORD, FORMAT, "posterior", "fit again", prepared)
