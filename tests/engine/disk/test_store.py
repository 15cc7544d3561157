"""Kernels on disk: what plain Zarr sees, resuming, and refusing."""

import errno
import pathlib
import shutil
import sys

import jax
import numpy as np
import pytest
import zarr
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, rbf

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._engine.disk import writing

X, X2 = examples(11, 3), examples(6, 3, seed=1)
FIXTURE = pathlib.Path(__file__).parent / "store_format_1.zarr"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel.zarr"


def write(path, function=None, x1=X, x2=None, get="ntk", size=4, **options):
    options = {"device_count": 1} | options
    return nb.batch(function or mlp().kernel_fn, size, out=path, **options)(x1, x2, get)


def contents(path):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in path.rglob("*") if p.is_file()}


def is_complete(path):
    return zarr.open(path, mode="r").attrs["ntkbatch"]["complete"]


def interrupted(monkeypatch, error, call, after=2):
    save, saved = writing._save, []

    def failing(*args):
        if len(saved) == after:
            raise error
        saved.append(save(*args))

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(writing, "_save", failing)
        call()


@pytest.mark.parametrize("x2", [None, X2])
def test_plain_zarr_opens_the_result(path, x2):
    lazy = write(path, x2=x2, device_count=-1)
    assert isinstance(lazy, zarr.Array)
    assert_close(np.asarray(lazy), mlp_ntk(X, x2))
    assert_close(zarr.open(path, mode="r")[2:5], mlp_ntk(X, x2)[2:5])
    assert is_complete(path)


def test_several_kernels_with_spatial_axes_make_a_group(path):
    kernel_fn, x = stax.serial(stax.Conv(2, (2, 2)), stax.Relu()).kernel_fn, examples(5, 3, 4, 1)
    lazy = write(path, kernel_fn, x, get=("nngp", "ntk"), size=2)
    assert_close(lazy.nngp[...], kernel_fn(x, None, "nngp"))
    assert_close(zarr.open(path, mode="r")["ntk"][...], kernel_fn(x, None, "ntk"))


def test_a_numpy_function_goes_to_disk(path):
    lazy = nb.batch(np.inner, 4, out=path)(X.astype(float), X2.astype(float))
    assert_close(lazy[...], np.inner(X.astype(float), X2.astype(float)))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("size", [3, 8])
def test_an_interrupted_call_resumes_with_any_tile(monkeypatch, path, error, size):
    interrupted(monkeypatch, error, lambda: write(path))
    partial, chunks = zarr.open(path, mode="r")[...], contents(path / "c")
    assert not is_complete(path)
    assert len(chunks) == 3
    assert np.isnan(partial).sum() == 11 * 11 - 3 * 16
    assert_close(write(path, size=size, memory_limit="16MiB")[...], mlp_ntk(X))
    assert chunks.items() <= contents(path).items()
    assert is_complete(path)


def test_a_finished_store_is_not_written_again_but_a_damaged_one_is_mended(path):
    write(path)
    before = contents(path)
    write(path, x1=jax.numpy.asarray(X), get="NTK")
    assert contents(path) == before
    (path / "c/0/1").write_bytes(b"cut short")
    (path / "c/2/2").unlink()
    assert_close(write(path)[...], mlp_ntk(X))


def test_a_chunk_of_nan_counts_as_written(path):
    assert np.isnan(write(path, x1=X * np.nan)[...]).all()
    assert is_complete(path)


OTHER_CALLS = {
    "data": {"x1": np.where(np.arange(11)[:, None] == 3, 0, X)},
    "second set": {"x2": X},
    "get": {"get": "nngp"},
    "hyperparameter": {"function": mlp(1 + 1e-6).kernel_fn},
    "network": {"function": stax.serial(stax.Dense(8), stax.Abs(), stax.Dense(1)).kernel_fn},
}


@pytest.mark.parametrize("change", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_a_different_call_is_refused(monkeypatch, path, change):
    interrupted(monkeypatch, KeyboardInterrupt(), lambda: write(path))
    before = contents(path)
    with pytest.raises(ValueError, match="different call"):
        write(path, **change)
    assert contents(path) == before


def test_a_difference_that_the_samples_miss_is_refused(path):
    def network(padding):
        return stax.serial(stax.Conv(2, (3,), padding=padding), stax.Flatten()).kernel_fn

    def clipped(x1, x2, low, high):
        return rbf(x1, x2).clip(low, high)

    x = np.pad(examples(11, 2, 1), ((0, 0), (1, 1), (0, 0)))
    write(path, network("SAME"), x)
    with pytest.raises(ValueError, match="another network"):
        write(path, network("CIRCULAR"), x)
    batched = nb.batch(clipped, out=path.with_name("other.zarr"))
    batched(X, X2, 0.0, high=9.0)
    batched(X, X2, low=0.0, high=9.0)
    with pytest.raises(ValueError, match="other arguments"):
        batched(X, X2, low=9.0, high=0.0)


def test_the_name_of_a_result_cannot_lead_out_of_the_store(path):
    write(path, lambda a, b, get: {"../up": rbf(a, b)})
    assert list(path.parent.iterdir()) == [path]
    assert_close(zarr.open(path, mode="r")["up"][...], rbf(X, X))


def test_a_different_closure_is_refused(path):
    write(path, lambda a, b, get: rbf(a, b, 1.0))
    with pytest.raises(ValueError, match="another kernel function"):
        write(path, lambda a, b, get: rbf(a, b, 1.01))


@pytest.mark.parametrize("kind", ["file", "folder", "zarr"])
def test_a_path_that_holds_something_else_is_refused(path, kind):
    if kind == "zarr":
        zarr.create_array(path, data=X)
    else:
        file = path if kind == "file" else path / "notes.txt"
        file.parent.mkdir(exist_ok=True)
        file.write_text("precious")
    before = contents(path.parent)
    with pytest.raises(FileExistsError, match="left as it is"):
        write(path)
    assert contents(path.parent) == before


def test_a_later_format_is_refused(path):
    write(path)
    attrs = zarr.open(path, mode="r+").attrs
    attrs["ntkbatch"] = attrs["ntkbatch"] | {"format": 99}
    with pytest.raises(ValueError, match="Upgrade"):
        write(path)


def test_a_sweep_resumes(monkeypatch, path):
    grid = {"W_std": [1.0, 2.0], "depth": [1, 2]}

    def call():
        return nb.sweep(mlp, grid, X, out=path, batch_size=8, device_count=1)

    interrupted(monkeypatch, KeyboardInterrupt(), call, after=4)
    assert_close(call()[...], nb.sweep(mlp, grid, X, device_count=1))
    assert dict(zarr.open(path, mode="r").attrs["ntkbatch"]["grid"]) == grid


def test_an_unfinished_store_of_format_1_resumes(path):
    """The fixture is this call's store, less two chunks. It must never be made again."""
    shutil.copytree(FIXTURE, path)
    x, kept = np.arange(18, dtype="float32").reshape(6, 3) % 5 - 1.5, contents(path / "c")
    assert_close(write(path, x1=x, size=3)[...], mlp_ntk(x))
    assert len(kept) == 2
    assert kept.items() <= contents(path).items()


def test_what_cannot_be_stored(monkeypatch, path):
    with pytest.raises(ValueError, match='get="ntk"'):
        write(path, get=None)
    with pytest.raises(ValueError, match="NaN"):
        write(path, lambda a, b, get: rbf(a, b) > 0.5)
    with pytest.raises(ValueError, match="outside them"):
        jax.jit(lambda x: write(path, x1=x))(X)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 90, 10))
    with pytest.raises(nb.MemoryBudgetError, match="on disk"):
        write(path)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match='"zarr" extra'):
        write(path)
    assert not path.exists()
