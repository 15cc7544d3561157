"""`batched.eigh` against NumPy's, on closed forms in float64."""

import logging
import tracemalloc

import jax
import numpy as np
import pytest
from support.kernels import examples, logged_plans, mlp, mlp_ntk

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat
from ntkbatch._engine import lanczos

X = examples(300, 4)
SMALL = 300**2 * 4
"""A limit that the kernel alone would fill."""


def linear(a, b):
    return np.asarray(a) @ np.asarray(b).T


def assert_eigenpairs(found, kernel, tolerance=1e-4, rounding=1e-6):
    values, vectors = (np.asarray(part, float) for part in found)
    vectors, expected = vectors.reshape(len(kernel), -1), np.linalg.eigvalsh(kernel)[::-1]
    floor = rounding * np.abs(expected).max()
    np.testing.assert_allclose(values, expected[: len(values)], tolerance, floor)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=10 * rounding)
    residuals = np.linalg.norm(kernel @ vectors - vectors * values, axis=0)
    assert (residuals <= tolerance * np.abs(values) + floor).all()
    assert (vectors.max(0) >= -vectors.min(0)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"device_count": 1},
        {"device_count": 1, "memory_limit": 3 * SMALL},
        {"device_count": 3, "memory_limit": SMALL, "store_on_device": False},
    ],
    ids=str,
)
def test_it_equals_numpy(options):
    values, vectors = nb.batch(mlp().kernel_fn, **options).eigh(X, 7, "ntk")
    assert (values.shape, vectors.shape, vectors.dtype) == ((7,), (300, 7), np.float32)
    assert isinstance(values, jax.Array) and isinstance(vectors, jax.Array)
    assert_eigenpairs((values, vectors), mlp_ntk(X))


@pytest.mark.thorough
def test_float64():
    with compat.enable_x64(True):
        x = examples(300, 4)
        found = nb.batch(mlp().kernel_fn, 0, 1, memory_limit=2 * SMALL).eigh(x, 7, get="ntk")
    assert_eigenpairs(found, mlp_ntk(x), 1e-9, 1e-13)


SPECTRA = {
    "repeated": [5] * 4 + [3] * 9 + [1] * 20,
    "clustered": [1 + 1e-3 * i for i in range(30)] + [0.5] * 100,
    "of low rank": [4, 2, 1],
    "zero": [],
    "flat": [1] * 300,
    "flat with a small peak": [1.001] + [1] * 299,
    "slowly falling": np.linspace(2, 1, 300),
    "steep": 0.1 ** np.arange(20),
    "indefinite": [3, 2, 1, -50, -40, *np.linspace(-1, 0.5, 20)],
    "tiny": 1e-25 * 0.8 ** np.arange(100),
    "huge": 1e25 * 0.8 ** np.arange(100),
}
EVERYDAY = ("repeated", "of low rank", "flat with a small peak")


@pytest.mark.parametrize("rotated", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "name",
    [n if n in EVERYDAY else pytest.param(n, marks=pytest.mark.thorough) for n in SPECTRA],
)
def test_hard_spectra(name, rotated):
    spectrum = np.pad(np.array(SPECTRA[name], float), (0, 300 - len(SPECTRA[name])))
    q = np.linalg.qr(examples(300, 300).astype(float))[0] if rotated else np.eye(300)
    kernel = (q * spectrum) @ q.T

    def entries(rows, columns):
        return kernel[np.ix_(np.asarray(rows), np.asarray(columns))].astype(np.float32)

    assert_eigenpairs(nb.batch(entries, memory_limit=SMALL).eigh(np.arange(300), 6), kernel)


@pytest.mark.parametrize("k", [1, 9, 10, 11, 40])
def test_any_number_up_to_all(k):
    x = X[:40].astype(float)
    assert_eigenpairs(nb.batch(linear).eigh(x, k), x @ x.T, 1e-9, 1e-13)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_a_held_kernel_whose_kth_eigenvalue_is_repeated(k):
    """As that of one-hot inputs is. LAPACK's bisection finds none of some such matrices' values."""
    for n in range(12, 40):
        for off in (0.31831, 1 / np.pi, 0.1):
            kernel = (1 - off) * np.eye(n) + off
            values, vectors = lanczos.dense(kernel, k)[:2]
            np.testing.assert_allclose(values, [1 + (n - 1) * off] + [1 - off] * (k - 1), 1e-13)
            np.testing.assert_allclose(kernel @ vectors, vectors * values, atol=1e-13)
            np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-13)


@pytest.mark.thorough
def test_data_on_disk_a_store_and_keywords(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x, out = np.load(tmp_path / "x.npy", mmap_mode="r"), tmp_path / "k.zarr"
    for options in ({}, {"out": out}, {"out": out, "memory_limit": "1GiB"}):
        batched = nb.batch(mlp().kernel_fn, 128, 1, **{"memory_limit": SMALL} | options)
        assert_eigenpairs(batched.eigh(x, 3, get="ntk", backend="xla"), mlp_ntk(X))
    assert out.exists()


@pytest.mark.parametrize("stored", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_paired_axes(stored, tmp_path):
    x, kernel_fn = examples(100, 3, 2), stax.serial(stax.Conv(1, (1,)), stax.Relu()).kernel_fn
    kernel = np.asarray(kernel_fn(x, None, "ntk"), float).transpose(0, 2, 1, 3).reshape(300, 300)
    out = tmp_path / "k.zarr" if stored else None
    found = nb.batch(kernel_fn, 40, 1, memory_limit=SMALL, out=out).eigh(x, 4, "ntk")
    assert found[1].shape == (100, 3, 4)
    assert_eigenpairs(found, kernel)


@pytest.mark.thorough
def test_it_keeps_to_the_limit_in_a_few_passes(caplog):
    x, limit = examples(2000, 8), 2**22
    batched = nb.batch(mlp().kernel_fn, device_count=1, memory_limit=limit)
    batched.eigh(x, 10, "ntk")  # Compiling allocates too.
    tracemalloc.start()
    with logged_plans() as plans, caplog.at_level(logging.DEBUG, "ntkbatch"):
        batched.eigh(x, 10, "ntk")
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held + max(plan.peak_bytes for plan in plans) <= limit
    assert 2 <= len(plans) <= 10


def test_it_says_when_it_has_not_converged():
    with pytest.warns(nb.predict.AccuracyWarning, match="not converged in 2 passes"):
        nb.batch(linear, memory_limit=SMALL).eigh(examples(300, 100), 5, max_passes=2)


@pytest.mark.parametrize("limit", [None, SMALL])
def test_bad_kernels_are_refused(limit):
    with pytest.raises(ValueError, match="symmetric"):
        nb.batch(lambda a, b: linear(a, np.roll(b, 1, 1)), memory_limit=limit).eigh(X, 2)
    with pytest.raises(ValueError, match="non-finite"):
        nb.batch(linear, memory_limit=limit).eigh(np.where(X > 3, np.nan, X), 2)


def test_bad_arguments_are_named():
    batched = nb.batch(mlp().kernel_fn, device_count=1, memory_limit=SMALL)
    for args, keywords, error, message in [
        ((0, "ntk"), {}, ValueError, "from 1 to 300"),
        ((301, "ntk"), {}, ValueError, "from 1 to 300"),
        ((2.5, "ntk"), {}, TypeError, "integer"),
        ((2, ("ntk", "nngp")), {}, ValueError, "one kernel"),
        ((2, "cov1"), {}, ValueError, "`eigh` needs a kernel of shape"),
        ((2, "ntk"), {"tolerance": 0}, ValueError, "`tolerance`"),
        ((2, "ntk"), {"max_passes": 1}, ValueError, "`max_passes`"),
        ((70, "ntk"), {}, nb.MemoryBudgetError, "ask for fewer"),
        ((300, "ntk"), {}, nb.MemoryBudgetError, "ask for fewer"),
    ]:
        with pytest.raises(error, match=message):
            batched.eigh(X, *args, **keywords)
    with pytest.raises(ValueError, match="outside"):
        jax.jit(lambda x: batched.eigh(x, 2, "ntk"))(X)
