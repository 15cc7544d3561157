"""`nb.export`, and its files in a process that has plain JAX."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import jax.export
import jax.extend.backend
import numpy as np
import pytest
import scipy.sparse
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk

import ntkbatch as nb

X, Y = examples(7, 3), examples(5, 3, seed=1)

STRANGER = """
import pathlib, sys
sys.modules["ntkbatch"] = None
import jax.export, numpy as np
program = jax.export.deserialize(bytearray(pathlib.Path("kernel.jax").read_bytes()))
np.savez("found.npz", **program.call(np.load("x1.npy"), np.load("x2.npy")))
"""


def load(path):
    return jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes()))


def dot(x1, x2):
    return x1 @ x2.T


def test_another_process_runs_it_at_other_sizes(tmp_path):
    batched = nb.batch(mlp().kernel_fn, 4)
    nb.export(batched, tmp_path / "kernel.jax", X[:2], Y[:2], get=("nngp", "ntk"))
    assert os.listdir(tmp_path) == ["kernel.jax"]
    np.save(tmp_path / "x1.npy", X)
    np.save(tmp_path / "x2.npy", Y)
    env = os.environ | {"XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", STRANGER], cwd=tmp_path, env=env, check=True)
    with np.load(tmp_path / "found.npz") as found:
        assert set(found) == {"nngp", "ntk"}
        assert_close(found["ntk"], mlp_ntk(X, Y))


@pytest.mark.filterwarnings("ignore:Exported being deserialized seems to be older")
def test_format_1_is_still_read_and_written(tmp_path, at_any_age):
    """The stored file is this test's own export, made on the oldest JAX."""
    nb.export(nb.batch(mlp().kernel_fn, 4), tmp_path / "new.jax", X, Y, get="ntk")
    old, new = load(pathlib.Path(__file__).with_name("format_1.jax")), load(tmp_path / "new.jax")
    assert old.fun_name == new.fun_name == "ntkbatch_format_1"
    assert (old.in_tree, old.out_tree) == (new.in_tree, new.out_tree)
    with jax.default_device(jax.devices("cpu")[0]):  # The platform that it was made for.
        assert_close(old.call(X, Y), mlp_ntk(X, Y))


def test_a_whole_kernel_becomes_a_dict(tmp_path):
    nb.export(mlp().kernel_fn, tmp_path / "k", X.astype(float), None, backend="reference")
    found = load(tmp_path / "k").call(Y)
    assert set(found) == {"nngp", "ntk", "cov1", "x1_is_x2"}
    assert_close(found["ntk"], mlp_ntk(Y))


def test_trees_given_shapes_and_other_platforms(tmp_path):
    def weighted(a, b):
        return a["weight"][:, None] * dot(a["x"], b)

    first = {"x": X, "weight": X[:, 0]}
    nb.export(nb.batch(weighted, 2), tmp_path / "k", first, Y, platforms=["cuda", "cpu"])
    assert load(tmp_path / "k").platforms == ("cuda", "cpu")
    assert_close(load(tmp_path / "k").call(first, X), weighted(first, X))
    columns = jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, n"), np.float32)
    nb.export(lambda a, b: a @ b, tmp_path / "k", X, columns)
    assert [aval.shape[0] for aval in load(tmp_path / "k").in_avals] == [7, 3]


@pytest.mark.parametrize(
    ("backends", "expected"), [(["cpu"], ("cuda", "rocm")), (["cpu", "rocm"], ("rocm",))]
)
def test_gpu_stands_for_the_platforms_that_jax_export_knows(
    tmp_path, monkeypatch, backends, expected
):
    monkeypatch.setattr(jax.extend.backend, "backends", lambda: dict.fromkeys(backends))
    assert nb.export(dot, tmp_path / "k", X, Y, platforms="gpu").platforms == expected


FORMS = {
    "rows": list,
    "nested lists": np.ndarray.tolist,
    "big-endian": lambda x: x.astype(">f4"),
    "sparse": scipy.sparse.csr_array,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_examples_come_in_any_form(tmp_path, form):
    function = functools.partial(nb.batch(mlp().kernel_fn, 4), get="ntk")
    program = nb.export(function, tmp_path / "k", form(X), form(Y))
    assert [(aval.shape[1:], aval.dtype) for aval in program.in_avals] == [((3,), X.dtype)] * 2


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "k").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        nb.export(dot, tmp_path / "k", X, Y)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"k": "old"}


def exporting(*arguments, **keywords):
    return functools.partial(nb.export, *arguments, **keywords)


def in_a_new_directory():
    os.mkdir("missing")
    return nb.export(dot, "missing/k", X, Y)


def weighted(x1, x2, weights):
    return dot(x1, x2) * weights.sum()


PLAIN = exporting(dot, "k", X, Y)
BY_NAME = exporting(mlp().kernel_fn, "k", X, Y, get="ntk")
# Each mistake, its error, and the remedy that the message advises.
MISTAKES = [
    (exporting(mlp(), "k", X), TypeError, "Pass a `kernel_fn`", BY_NAME),
    (exporting(dot, X, Y), TypeError, "before the examples", PLAIN),
    (exporting(dot, "k"), TypeError, "needs examples", PLAIN),
    (exporting(dot, "missing/k", X, Y), FileNotFoundError, "Make it first", in_a_new_directory),
    (exporting(dot, ".", X, Y), FileExistsError, "Choose another path", PLAIN),
    (exporting(dot, "k", X, Y, format="jx"), ValueError, "jax", PLAIN),
    (exporting(mlp().kernel_fn, "k", X, Y, "ntk"), TypeError, "`get='ntk'`", BY_NAME),
    (
        exporting(weighted, "k", (X, Y), Y),
        ValueError,
        "by keyword, as a constant",
        exporting(weighted, "k", X, Y, weights=Y),
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message", "remedy"), MISTAKES)
def test_mistakes_are_explained(mistake, error, message, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        mistake()
    assert not os.listdir()
    assert remedy().call(Y, X).shape == (5, 7)


@pytest.mark.parametrize(
    ("format", "module", "extra"),
    [("jax", "flatbuffers", "export"), ("tensorflow", "tensorflow", "tensorflow")],
)
def test_a_missing_library_names_its_extra(format, module, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f'its "{extra}" extra'):
        nb.export(dot, tmp_path / "k", X, Y, format=format)
