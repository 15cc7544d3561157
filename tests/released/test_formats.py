"""What each release stored still opens, and gives what it gave then."""

import pathlib
import pickle
import pickletools
import shutil

import jax
import jax.export
import numpy as np
import pytest
import zarr
from support import released
from support.agreement import assert_close

from ntkbatch import _pickles, predict, stax

pytestmark = pytest.mark.parametrize(
    "folder", sorted(pathlib.Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name
)


def assert_as_stored(results, path):
    with np.load(path.with_name("expected.npz")) as archive:
        count = sum(name.startswith(f"{path.name}/") for name in archive)
        expected = [archive[f"{path.name}/{index}"] for index in range(count)]
    for leaf, stored in zip(jax.tree.leaves(results), expected, strict=True):
        if stored.dtype.kind == "f":
            assert_close(leaf, stored, 1e-4)
        else:
            assert np.array_equal(leaf, stored)


@pytest.mark.parametrize("name", released.PICKLES)
def test_a_pickle_opens_and_is_written_again_without_private_paths(folder, name):
    path = folder / f"{name}.pickle"
    first = pickle.loads(path.read_bytes())
    again = pickle.dumps(first)
    for value in (first, pickle.loads(again)):
        assert_as_stored(released.PICKLES[name].use(value), path)
    texts = {text for _, text, _ in pickletools.genops(again) if isinstance(text, str)}
    functions = {"ntkbatch._core.get", "ntkbatch._layers.graphs"}  # `_rebuild` and `_as_given`.
    assert {text for text in texts if text.startswith("ntkbatch")} <= {
        _pickles.__name__,
        *functions,
    }


def test_pickled_layers_have_the_fields_of_new_ones(folder):
    layers = pickle.loads((folder / "every_layer.pickle").read_bytes())
    for old, new in zip(layers, released.every_layer(), strict=True):
        assert type(old) is type(new) is getattr(stax, type(new).__name__)
        assert vars(old).keys() == vars(new).keys()


def test_a_pickle_from_a_later_release_says_so(folder):
    with pytest.raises(ValueError, match="Upgrade ntkbatch"):
        _pickles.restore(_pickles.FORMAT + 1, "Relu", {})


@pytest.mark.parametrize("name", released.POSTERIORS)
def test_a_saved_posterior_predicts(folder, name):
    path = folder / f"{name}.npz"
    assert_as_stored(released.POSTERIORS[name].use(predict.load(path)), path)


@pytest.mark.parametrize(
    "file", ["posterior_cholesky.pickle", "posterior_own.pickle", "float64.npz", "cg.npz"]
)
def test_a_posterior_grows_though_its_labels_were_not_stored(folder, file):
    path, name = folder / file, file.split(".")[0]
    old = predict.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    new = (released.PICKLES | released.POSTERIORS)[name].make()
    x, y = released.Z[:2], released.Y[:2]
    assert_close(*(each.update(x, y, noise=0.1).weights for each in (old, new)), 1e-3)


@pytest.mark.parametrize("name", released.STORES)
def test_a_store_opens_or_resumes_and_keeps_its_chunks(folder, name, tmp_path):
    def chunks():
        files = (file for file in copy.glob("**/c/**/*") if file.is_file())
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}

    path = folder / f"{name}.zarr"
    copy = shutil.copytree(path, tmp_path / path.name)
    before = chunks()
    assert_as_stored(released.STORES[name](copy), path)
    assert before.items() <= chunks().items()
    assert (len(chunks()) > len(before)) == name.startswith("unfinished")
    assert zarr.open(copy, mode="r").attrs["ntkbatch"]["complete"]


@pytest.mark.filterwarnings("ignore:Exported being deserialized seems to be older")
def test_an_export_runs_and_has_the_layout_of_a_new_one(folder, tmp_path, at_any_age):
    released.export(tmp_path / "export.jax")
    old, new = (
        jax.export.deserialize(bytearray((place / "export.jax").read_bytes()))
        for place in (folder, tmp_path)
    )
    assert (old.fun_name, old.in_tree, old.out_tree) == (new.fun_name, new.in_tree, new.out_tree)
    if jax.__version_info__ >= (0, 10, 2):  # Which wrote it. JAX runs no program of a later one.
        assert_as_stored(old.call(released.Z, released.X), folder / "export.jax")
