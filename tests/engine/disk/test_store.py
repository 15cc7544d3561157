"""Kernels on disk: what plain Zarr sees, resuming, and refusing."""

import errno
import fcntl
import functools
import pathlib
import re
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
from ntkbatch._engine.disk import lock, store, writing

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


DAMAGE = {
    "zeros": lambda data: bytes(len(data)),
    "one bit": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "empty": lambda data: b"",
    "longer": lambda data: data + data,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_chunk_is_computed_again_and_no_other(path, damage):
    both = write(path, x2=X2, get=("nngp", "ntk"))
    before, file = contents(path / "ntk/c"), path / "ntk/c/1/0"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match="checksum"):
        both.ntk[...]
    assert_close(write(path, x2=X2, get=("nngp", "ntk")).ntk[...], mlp_ntk(X, X2))
    assert [name for name, now in contents(path / "ntk/c").items() if now != before[name]] == [file]


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_fit_mends_the_store_that_it_reads(path, solver):
    write(path)
    file = path / "c/2/0"
    file.write_bytes(DAMAGE["zeros"](file.read_bytes()))
    options = {"diag_reg": 1, "diag_reg_absolute_scale": True, "tolerance": 1e-6}
    posterior = nb.predict.fit(mlp().kernel_fn, X, X, out=path, solver=solver, **options)
    expected = np.linalg.solve(mlp_ntk(X) + np.eye(11), X)
    assert_close(posterior.weights, expected, 1e-4, scale=abs(expected).max())


METADATA_DAMAGE = {
    "empty": lambda text: "",
    "cut short": lambda text: text[:200],
    "zeros": lambda text: "\0" * len(text),
    "a list": lambda text: "[]",
    "byte order": lambda text: text.replace("little", "big"),
    "type": lambda text: text.replace('"float32"', '"int32"'),
    "shape": lambda text: text.replace("11", "10", 1),
    "chunk": lambda text: text.replace('"chunk": [\n        4', '"chunk": [2'),
    "format": lambda text: text.replace('"format": 2', '"format": 1'),
    "field": lambda text: text.replace('"digest"', '"digesu"'),
    "key": lambda text: text.replace('"ntkbatch"', '"ntkbatcg"'),
}


@pytest.mark.parametrize("damage", METADATA_DAMAGE.values(), ids=METADATA_DAMAGE)
def test_damaged_metadata_is_named(path, damage):
    write(path)
    file = path / "zarr.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(ValueError, match=re.escape(f"{file} is damaged")):
        write(path)


def test_the_damaged_metadata_of_one_array_is_named(path):
    write(path, get=("nngp", "ntk"))
    (path / "ntk/zarr.json").write_text("")
    with pytest.raises(ValueError, match=r"ntk/zarr\.json is damaged"):
        write(path, get=("nngp", "ntk"))


def while_writing(monkeypatch, path, intrude):
    """Writes a store, and calls `intrude` after its first chunk."""
    save = writing._save

    def save_and_intrude(*args):
        save(*args)
        monkeypatch.setattr(writing, "_save", save)
        intrude()

    monkeypatch.setattr(writing, "_save", save_and_intrude)
    return write(path)


def test_one_call_writes_at_a_time_and_any_number_read(monkeypatch, path):
    def again():
        with pytest.raises(ValueError, match="being written by another call"):
            write(path)

    assert_close(while_writing(monkeypatch, path, again)[...], mlp_ntk(X))
    assert {file.name for file in path.iterdir()} == {"c", "zarr.json"}
    with lock.writing(path):
        assert_close(write(path)[...], mlp_ntk(X))


def test_a_writer_stops_when_its_store_is_replaced(monkeypatch, path):
    def replace():
        shutil.rmtree(path)
        write(path, x1=2 * X)

    with pytest.raises(ValueError, match="deleted or replaced"):
        while_writing(monkeypatch, path, replace)
    assert_close(zarr.open(path, mode="r")[...], mlp_ntk(2 * X))


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_calls_that_find_a_path_free_one_is_refused(monkeypatch, path, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    write_once, errors = store._write_once, []

    def overtaken(*args):
        monkeypatch.setattr(store, "_write_once", write_once)
        try:
            write(path, x1=2 * X)
        except ValueError as error:
            errors.append(error)
        write_once(*args)

    monkeypatch.setattr(store, "_write_once", overtaken)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    try:
        write(path)
    except ValueError as error:
        errors.append(error)
    assert len(errors) == 1
    assert_close(zarr.open(path, mode="r")[...], mlp_ntk(X if has_locks else 2 * X))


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


def test_zeros_in_a_store_of_format_1_are_computed_again(path):
    shutil.copytree(FIXTURE, path)
    (path / "c/0/0").write_bytes(DAMAGE["zeros"]((path / "c/0/0").read_bytes()))
    x = np.arange(18, dtype="float32").reshape(6, 3) % 5 - 1.5
    assert_close(write(path, x1=x, size=3)[...], mlp_ntk(x))
    assert zarr.open(path, mode="r").attrs["ntkbatch"]["format"] == 1


def after(prepare):
    return lambda path: (prepare(path), write(path))


def having(function, **options):
    return functools.partial(write, function=function, **options)


def deleted(path):
    shutil.rmtree(path)
    return write(path)


def elsewhere(path):
    return write(path.with_name("other.zarr"))


def near(a, b, get):
    return rbf(a, b) > 0.5


def spatial(*tail):
    kernel_fn = stax.serial(stax.Conv(1, (1,)), *tail).kernel_fn
    return functools.partial(write, function=kernel_fn, x1=examples(2, 30, 1))


def swept(path):
    return nb.sweep(mlp, {"W_std": [1.0]}, X, out=path, device_count=1)


def traced(path):
    return jax.jit(lambda x: write(path, x1=x))(X)


# Each mistake, its error, and the remedy that the message advises.
MISTAKES = [
    (lambda _: write("s3://bucket/k"), ValueError, "mounted file system", write),
    (having(None, get=None), ValueError, 'get="ntk"', write),
    (having(near), ValueError, "Cast it", having(lambda *args: near(*args).astype(float))),
    (
        having(lambda a, b, get: {"k+": rbf(a, b), "k-": rbf(a, b)}),
        ValueError,
        "letters or digits",
        having(lambda a, b, get: {"k1": rbf(a, b), "k2": rbf(a, b)}),
    ),
    (traced, ValueError, "outside them", write),
    (traced, ValueError, "use `sweep", swept),
    (spatial(), nb.MemoryBudgetError, "on disk.*with Flatten", spatial(stax.Flatten())),
    (after(having(None, get="nngp")), ValueError, "another path", elsewhere),
    (after(having(None, get="nngp")), ValueError, "delete this one", deleted),
    (after(lambda path: (path / "notes").mkdir(parents=True)), FileExistsError, "delete", deleted),
]


@pytest.mark.parametrize(("mistake", "error", "message", "remedy"), MISTAKES)
def test_the_remedy_of_each_error_works(monkeypatch, path, mistake, error, message, remedy):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9000, 0, 9000))
    with pytest.raises(error, match=message):
        mistake(path)
    assert path.exists() == (remedy in (deleted, elsewhere))
    assert all(np.isfinite(array[...]).all() for array in jax.tree.leaves(remedy(path)))


def test_without_zarr_the_extra_is_named(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match='"zarr" extra'):
        write(path)
