"""A store tells a user's functions apart by their constants, and still resumes the same one."""

import functools
import os
import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from support.agreement import assert_close
from support.kernels import examples

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._engine.disk import chunks, store

# Far apart but for a few near-copies, so that the four samples are 0 or 1 for any gamma.
X = 3 * examples(16, 20)
X[9:12] = X[2:5] + 0.01 * examples(3, 20, seed=1)
SETTINGS = {}


def rbf(x1, x2, gamma, xp=jnp):
    x2 = x1 if x2 is None else x2
    return xp.exp(-gamma * ((x1[:, None] - x2[None]) ** 2).sum(-1))


def in_numpy(x1, x2, gamma):
    return rbf(np.asarray(x1), x2 if x2 is None else np.asarray(x2), gamma, np)


class Rbf:
    def __init__(self, gamma):
        self.gamma = gamma

    def __call__(self, x1, x2):
        return rbf(x1, x2, self.gamma)


def by_global(gamma):
    SETTINGS["gamma"] = gamma
    return (lambda a, b: rbf(a, b, SETTINGS["gamma"]),)


def by_layer(gamma):
    def kernel_fn(k, **_):
        second = k.cov1 if k.cov2 is None else k.cov2
        distances = jnp.maximum(k.cov1[:, None] + second[None] - 2 * k.nngp, 0)
        return k.replace(nngp=jnp.exp(-gamma * jnp.round(20 * distances, 3)))

    layer = (lambda rng, shape: (shape, ()), lambda params, x, **_: x, kernel_fn)
    return stax.serial(stax.Dense(1), layer).kernel_fn, "nngp"


WAYS = {
    "closure": lambda gamma: (lambda a, b: rbf(a, b, gamma),),
    "global": by_global,
    "partial": lambda gamma: (functools.partial(rbf, gamma=gamma),),
    "attribute": lambda gamma: (Rbf(gamma),),
    "argument": lambda gamma: (lambda a, b, kernel: kernel(a, b), Rbf(gamma)),
    "numpy": lambda gamma: (lambda a, b: in_numpy(a, b, gamma),),
    "layer": by_layer,
}


def write(path, function, *args, size=8, **options):
    return nb.batch(function, size, 1, out=path, **options)(X, None, *args)[...]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel.zarr"


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_another_constant_is_refused_and_the_same_resumes(path, way):
    first = write(path, *way(1.0))
    (path / "c/0/1").unlink()  # That of the near-copies.
    with pytest.raises(ValueError, match=r"gamma.*` was 1, and is now 2\."):
        write(path, *way(2.0))
    assert_close(write(path, *way(1), memory_limit="16MiB"), first)


def test_what_a_function_changes_by_running_is_no_constant(path):
    shapes, counts = [], {"tiles": 0, "gamma": 1.0}

    def counting(a, b):
        shapes.append(a.shape)
        counts["tiles"] += len(a) == 8
        return in_numpy(a, b, counts["gamma"])

    write(path, counting)
    (path / "c/0/1").unlink()
    assert_close(write(path, counting, size=4), in_numpy(X, X, 1.0))
    counts["gamma"] = 2.0
    with pytest.raises(ValueError, match="gamma"):
        write(path, counting)


def test_a_constant_that_does_not_matter_can_be_struck_from_the_record(path):
    def timed(started):
        return lambda a, b: (started, in_numpy(a, b, 1.0))[1]

    write(path, timed(10.0))
    with pytest.raises(ValueError, match=r"`kernel_fn\.started`"):
        write(path, timed(20.0))
    attrs = zarr.open(path, mode="r+").attrs
    record = attrs["ntkbatch"]
    del record["constants"]["kernel_fn.started"]
    attrs["ntkbatch"] = record
    assert_close(write(path, timed(20.0)), in_numpy(X, X, 1.0))


def test_a_text_is_not_written_out(path):
    write(path, lambda a, b, token="open sesame": in_numpy(a, b, 1.0))
    assert "sesame" not in (path / "zarr.json").read_text()


def test_stored_entries_show_what_no_constant_does(monkeypatch, path):
    def from_outside(a, b):
        return in_numpy(a, b, float(os.environ["GAMMA"]))

    monkeypatch.setenv("GAMMA", "100")
    write(path, from_outside)
    monkeypatch.setenv("GAMMA", "200")
    with pytest.raises(ValueError, match=r"entry \(\d, \d+\) differs"):
        write(path, from_outside)


def test_a_pair_that_rounds_otherwise_than_its_tile_is_not_refused(monkeypatch, path):
    first, entry = write(path, Rbf(100.0)), chunks.fingerprint.entry

    def rough(bound, origin):
        return [value * (0.5 if 0.1 < value < 0.9 else 1) for value in entry(bound, origin)]

    monkeypatch.setattr(chunks.fingerprint, "entry", rough)
    assert_close(write(path, Rbf(100.0)), first)


def test_format_1_has_no_constants_and_is_told_by_its_entries(monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 1)
        first = write(path, Rbf(1.0))
    with pytest.raises(ValueError, match="another kernel function: entry"):
        write(path, Rbf(2.0))
    assert_close(write(path, Rbf(1.0), size=4), first)


def scaled_inner(scale, weights):
    """The fixture holds this code's digest, so it must stay as it is."""
    network = stax.Dense(1, 2.0)
    return lambda a, b: scale * network.kernel_fn(a * weights, b * weights, "nngp")


def write_format_2(path, scale=1.5):
    x = np.arange(18, dtype="float32").reshape(6, 3) % 5 + 1
    kernel_fn = scaled_inner(scale, np.float32([[1, 2, 3]]))
    return nb.batch(kernel_fn, 3, 1, out=path)(x, x + 1), 2 * x * [1, 4, 9] @ (x + 1).T


def test_an_unfinished_store_of_format_2_resumes(path):
    """The fixture is this call's store, less two chunks. It must never be made again."""
    shutil.copytree(pathlib.Path(__file__).with_name("store_format_2.zarr"), path)
    kept = {file: file.stat().st_mtime_ns for file in path.glob("c/*/*")}
    with pytest.raises(ValueError, match=r"`kernel_fn\.scale` was 1\.5"):
        write_format_2(path, 1.5 + 1e-9)
    lazy, expected = write_format_2(path)
    assert_close(lazy[...], expected)
    assert len(kept) == 2
    assert kept == {file: file.stat().st_mtime_ns for file in kept}


@pytest.mark.parametrize("shifted", ["x", "offsets"])
def test_data_that_differ_only_beyond_float32_are_other_data(path, shifted):
    def laplace(a, b, offsets):
        return np.exp(-np.abs(np.asarray(a) - np.asarray(b).T + offsets[0] - offsets[1]) / 500)

    def call():
        return nb.batch(laplace, 6, 1, out=path)(given["x"], given["x"], given["offsets"])[...]

    given = {"x": 1.7e9 + 1280.0 * np.arange(12)[:, None], "offsets": np.full(9, 1.7e9)}
    assert_close(call(), call())
    given[shifted][8] += 50
    with pytest.raises(ValueError, match="other data"):
        call()
