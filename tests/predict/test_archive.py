"""Saving and loading posteriors."""

import json
import pathlib

import jax
import numpy as np
import pytest
from support import catalogue, regression
from support.activations import SHARED, stored_case
from support.agreement import assert_close
from support.kernels import examples, mlp, mlp_ntk, rbf
from support.networks import NETWORKS

from ntkbatch import _storage, predict, stax
from ntkbatch._core import compat
from ntkbatch._predict.posteriors import archive

X, Y, Z = examples(12, 5), examples(12, 2, seed=1), examples(6, 5, seed=2)
RIDGE = {"diag_reg": 0.1, "diag_reg_absolute_scale": True, "tolerance": 1e-5}
FIXTURE = pathlib.Path(__file__).with_name("posterior_format_1.npz")
"""`fit(mlp().kernel_fn, X, Y, **RIDGE)`, as released. Never to be written again."""


def test_a_file_of_format_1_predicts_as_it_did():
    posterior = predict.load(FIXTURE)
    mean, covariance = regression.posterior("ntk", X, Y, Z, 0.1)
    assert_close(posterior.mean(Z), mean)
    assert_close(posterior.variance(Z), np.diagonal(covariance), 1e-4)
    assert posterior.leave_one_out_error() > 0 > posterior.log_marginal_likelihood()


@pytest.mark.parametrize(
    "options", [{"solver": "cg"}, {"compute_dtype": "float64"}, {"mask_constant": np.nan}], ids=str
)
def test_it_comes_back_the_same(options, tmp_path):
    saved = predict.fit(mlp().kernel_fn, X, Y[:, 0], "nngp", **RIDGE | options)
    saved.save(tmp_path / "posterior")
    loaded = predict.load(tmp_path / "posterior")
    assert [path.name for path in tmp_path.iterdir()] == ["posterior"]
    assert (loaded.solver, loaded.passes, loaded.reason) == (
        saved.solver,
        saved.passes,
        saved.reason,
    )
    assert np.array_equal(loaded.mean(Z), saved.mean(Z))
    assert np.array_equal(loaded.variance(Z), saved.variance(Z))


def test_a_file_opens_under_the_other_precision(tmp_path):
    expected = regression.posterior("ntk", X, Y, Z, 0.1)[0]
    with compat.enable_x64(True):
        assert_close(predict.load(FIXTURE).mean(Z), expected, 1e-5)
        predict.fit(mlp().kernel_fn, X, Y, **RIDGE).save(tmp_path / "wide.npz")
    assert_close(predict.load(tmp_path / "wide.npz").mean(Z), expected, 2e-7)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_layer_is_rebuilt_or_known_to_hold_code():
    cases = catalogue.EVERYDAY | NETWORKS
    networks = {name: case.build(stax) for name, case in cases.items()}
    networks |= dict(zip(SHARED, stored_case(stax)[1], strict=True)) | {"Tanh": stax.Tanh()}
    rebuilt = set()
    for name, network in networks.items():
        members = []
        try:
            text = json.dumps(_storage.encode(network, members))
        except _storage.NotData:
            assert network._requirements().opaque or network._requirements().foreign, name
            continue
        twin = _storage.decode(json.loads(text), members)
        assert jax.tree.structure(twin) == jax.tree.structure(network), name
        assert jax.tree.all(jax.tree.map(np.array_equal, twin, network)), name
        rebuilt.add(name)
    assert len(rebuilt) > 0.8 * len(networks)


def test_a_function_of_the_users_is_asked_for_and_checked(tmp_path):
    saved, path = predict.fit(rbf, X, Y, None, scale=0.5), tmp_path / "posterior.npz"
    saved.save(path)
    assert np.array_equal(predict.load(path, rbf).mean(Z), saved.mean(Z))
    with pytest.raises(ValueError, match=r"load\(path, kernel_fn=\.\.\.\)"):
        predict.load(path)
    with pytest.raises(ValueError, match="another kernel"):
        predict.load(path, rbf, scale=0.6)
    with pytest.raises(ValueError, match="another kernel"):
        predict.load(FIXTURE, lambda x1, x2, get: 2 * mlp_ntk(x1, x2))


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    whole, path = FIXTURE.read_bytes(), tmp_path / "damaged.npz"
    original, refused = jax.tree.leaves(predict.load(FIXTURE)), 0
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            leaves = jax.tree.leaves(predict.load(path))
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
        else:  # A byte that no reader looks at, such as a date.
            assert all(map(np.array_equal, leaves, original))
    assert refused > len(whole) / 13 / 2
    for content in (b"", whole[:-1], whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            predict.load(path)


def test_a_damaged_header_of_a_long_array_allocates_nothing(tmp_path):
    """Its checksum is read long after its header. Any digit of a size or a method may change."""
    path = tmp_path / "damaged.npz"
    predict.fit(mlp().kernel_fn, examples(3, 9000), Y[:3]).save(path)
    whole = path.read_bytes()
    header, entry = whole.index(b"\x93NUMPY"), whole.index(b"PK\x01\x02")
    changes = [(at, value) for at in range(header, header + 80) for value in b"9e(\xff"]
    for at, value in [*changes, *((entry + 10, method) for method in (8, 12, 14, 93))]:
        if whole[at] != value:
            path.write_bytes(whole[:at] + bytes([value]) + whole[at + 1 :])
            with pytest.raises(ValueError, match=r"damaged\.npz is damaged"):
                predict.load(path)


def test_other_files_are_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "pickled.npz", ntkbatch_posterior=np.array([print], object))
    with pytest.raises(ValueError, match="not a saved posterior"):
        predict.load(tmp_path / "pickled.npz")
    posterior = predict.load(FIXTURE)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", 3)
        posterior.save(tmp_path / "later.npz")
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        predict.load(tmp_path / "later.npz")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "posterior.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        predict.load(FIXTURE).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
