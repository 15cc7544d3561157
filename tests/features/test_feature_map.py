"""What a map does for its user: transforms, memory, data, files and errors."""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._features import steps, tiling

thorough = pytest.mark.thorough
RELEASED = pathlib.Path(__file__).with_name("released")
CONV = stax.Conv(4, (3,), padding="SAME", W_std=1.4, b_std=0.1)
POOLED = stax.serial(CONV, stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1, 1.0, 0.1))
MLP = stax.serial(stax.Flatten(), stax.Dense(4, 1.4, 0.1), stax.Relu(), stax.Dense(1))
X = np.random.default_rng(0).integers(0, 9, (64, 6, 2)).astype(np.float32)
both = pytest.mark.parametrize("network", [POOLED, MLP], ids=["pooled", "mlp"])
mostly_pooled = pytest.mark.parametrize(
    "network", [POOLED, pytest.param(MLP, marks=thorough)], ids=["pooled", "mlp"]
)


@functools.cache
def built(network):
    return nb.feature_map(network.kernel_fn, X, "nngp", rank=32)


def assert_near(found, expected, tolerance=1e-4):
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


@mostly_pooled
def test_its_gradient_under_jit_is_that_of_the_exact_kernel(network):
    phi, x = built(network), X[:8].copy()
    x[0] = 0
    total = np.asarray(phi(X)).sum(0)
    found = jax.jit(jax.grad(lambda x, phi: phi(x).sum(0) @ total))(x, phi)
    expected = jax.grad(lambda x: network.kernel_fn(x, X, "nngp", backend="reference").sum())(x)
    assert np.isfinite(found).all()
    assert_near(found[1:], expected[1:], 0.05)


@thorough
@both
def test_vmap(network):
    phi = built(network)
    assert_near(jax.vmap(phi)(X.reshape(2, 32, 6, 2)).reshape(64, -1), phi(X))


@thorough
@both
def test_it_is_exported(network, tmp_path):
    nb.export(built(network), tmp_path / "phi.jax", X)
    program = jax.export.deserialize(bytearray((tmp_path / "phi.jax").read_bytes()))
    assert_near(program.call(X[:5]), built(network)(X[:5]))


@thorough
@both
def test_sharded_examples(network):
    mesh = jax.make_mesh((2,), ("examples",), devices=jax.devices()[:2])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("examples"))
    phi = nb.feature_map(network.kernel_fn, jax.device_put(X, sharding), "nngp", rank=32)
    x, expected = (
        jax.device_put(np.tile(X, (9, 1, 1)), sharding),
        np.tile(built(network)(X), (9, 1)),
    )
    for features in (phi(x), jax.jit(phi)(x)):
        assert_near(np.asarray(features), expected)


@thorough
@both
def test_it_tiles_itself_within_the_limit(network):
    limit, x = 2**20, np.tile(X, (40, 1, 1))[:-3]
    phi = nb.feature_map(network.kernel_fn, X, "nngp", rank=32, memory_limit=limit)
    call = jax.jit(lambda phi, x: phi(x)).lower(phi, x).compile()
    slope = jax.jit(jax.grad(lambda x, phi: (phi(x) ** 2).sum())).lower(x, phi).compile()
    for features in (phi(x), call(phi, x)):
        assert_near(features, np.tile(built(network)(X), (40, 1))[:-3])
    assert call.memory_analysis().temp_size_in_bytes <= limit
    assert slope.memory_analysis().temp_size_in_bytes <= 2 * limit
    with pytest.raises(nb.MemoryBudgetError, match="Pass fewer"):
        phi(np.tile(x, (10, 1, 1)))


@thorough
@pytest.mark.parametrize("activation", [stax.Relu(), stax.Silu()], ids=["Relu", "Silu"])
def test_a_formulas_own_scratch_counts_against_the_limit(activation, monkeypatch):
    limit, x, held = 2**23, np.random.default_rng(0).normal(size=(100, 64, 2)), []

    def watched(jitted):
        def call(*arguments):
            held.append(jitted.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
            return jitted(*arguments)

        call.lower = jitted.lower
        return call

    kernel_fn = stax.serial(CONV, activation, stax.GlobalAvgPool()).kernel_fn
    with monkeypatch.context() as patch:
        for name in ("_in_pieces", "_compiled"):
            patch.setattr(tiling, name, watched(getattr(tiling, name)))
        phi = nb.feature_map(kernel_fn, x, "ntk", rank=64, memory_limit=limit)
        rows = np.asarray(phi(x))
    slope = jax.jit(jax.grad(lambda x, phi: (phi(x) ** 2).sum())).lower(x, phi).compile()
    assert max(held) <= limit and slope.memory_analysis().temp_size_in_bytes <= limit
    whole = np.asarray(nb.feature_map(kernel_fn, x, "ntk", rank=64)(x))
    assert_near(rows @ rows.T, whole @ whole.T, 1e-3)


@thorough
def test_an_example_too_large_to_build_with_is_refused():
    x = np.random.default_rng(0).normal(size=(128, 20_000, 2))
    with pytest.raises(nb.MemoryBudgetError, match="one example"):
        nb.feature_map(POOLED.kernel_fn, x, "ntk", rank=64, memory_limit="16MiB")


@both
def test_a_rank_that_does_not_fit_is_refused_at_once(network):
    x = np.broadcast_to(X[0], (10**6, 6, 2))
    with pytest.raises(nb.MemoryBudgetError, match="Lower `rank`"):
        nb.feature_map(network.kernel_fn, x, "nngp", rank=10**5, memory_limit="1GiB")


@mostly_pooled
def test_data_as_users_hold_it(network, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(">f8"))
    stored = zarr.open_array(
        tmp_path / "x.zarr", mode="w", shape=X.shape, chunks=(7, 6, 2), dtype="u1"
    )
    stored[:] = X
    expected = built(network)(X)
    for x in (np.load(tmp_path / "x.npy", "r"), stored, X.tolist(), list(X), jnp.bfloat16(X)):
        assert np.array_equal(built(network)(x), expected)
    again = nb.feature_map(nb.batch(network.kernel_fn), stored, "nngp", rank=32)
    assert np.array_equal(again(X), expected)
    assert built(network)(X[:0]).shape == (0, built(network).rank)


@thorough
def test_only_a_sample_of_a_stored_set_is_read():
    class Stored:
        shape, dtype, chunks, read = (10**9, 6, 2), X.dtype, (1, 6, 2), 0

        def __getitem__(self, index):
            self.read += index[0].stop - index[0].start
            return X[np.arange(index[0].start, index[0].stop) % len(X)]

        def __array__(self):
            raise AssertionError

    for network in (POOLED, MLP):
        assert nb.feature_map(network.kernel_fn, x := Stored(), "nngp", rank=32).error < 0.02
        assert x.read < 10_000


@both
def test_nan_stays_in_its_own_row(network):
    x = X.copy()
    x[3, 0, 0] = np.nan
    assert np.flatnonzero(np.isnan(built(network)(x)).any(1)).tolist() == [3]
    with pytest.raises(ValueError, match="`x` holds NaN"):
        nb.feature_map(network.kernel_fn, x[2:4], "nngp")


@thorough
def test_the_key_decides_the_landmarks():
    keys = 1, jax.random.key(1), jax.random.PRNGKey(1)
    a, b, c = (nb.feature_map(MLP.kernel_fn, X, "nngp", rank=32, key=key)(X) for key in keys)
    assert np.array_equal(b, c) and not np.array_equal(a, built(MLP)(X))


@both
def test_files_and_pickles(network, tmp_path):
    phi = built(network)
    phi.save(tmp_path / "phi")
    for twin in (nb.FeatureMap.load(tmp_path / "phi"), pickle.loads(pickle.dumps(phi))):
        assert np.array_equal(twin(X), phi(X))
        assert (twin.error, twin.rank, twin.get) == (phi.error, phi.rank, phi.get)
    (tmp_path / "phi").write_bytes((tmp_path / "phi").read_bytes()[:-100])
    with pytest.raises(ValueError, match="not a saved feature map"):
        nb.FeatureMap.load(tmp_path / "phi")


@thorough
def test_a_function_of_the_users_is_passed_again(tmp_path):
    def network(function):
        return stax.serial(CONV, stax.ElementwiseNumerical(function, 12), stax.GlobalAvgPool())

    kernel_fn, x = network(lambda x: jnp.tanh(x)).kernel_fn, X / 8
    (phi := nb.feature_map(kernel_fn, x, "nngp", rank=8)).save(path := tmp_path / "phi")
    assert np.array_equal(nb.FeatureMap.load(path, kernel_fn)(x), phi(x))
    with pytest.raises(ValueError, match="Pass it again"):
        nb.FeatureMap.load(path)
    with pytest.raises(ValueError, match="another network"):
        nb.FeatureMap.load(path, network(jnp.sin).kernel_fn)


@thorough
def test_a_float64_map_is_not_run_in_float32(tmp_path):
    with nb._core.compat.enable_x64(True):
        phi = nb.feature_map(MLP.kernel_fn, X, "nngp", rank=8)
        phi.save(tmp_path / "phi")
    for use in (lambda: phi(X), lambda: nb.FeatureMap.load(tmp_path / "phi")):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            use()


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("[0-9]*")), ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["patches.npz", "examples.npz", "examples.pickle"])
def test_what_each_format_stored_gives_what_it_gave(folder, name):
    path = folder / name
    is_file = path.suffix == ".npz"
    phi = nb.FeatureMap.load(path) if is_file else pickle.loads(path.read_bytes())
    with np.load(path.with_name("stored.npz")) as stored:
        assert_near(phi(stored["x"]), stored[path.stem], 1e-3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"get": ("nngp", "ntk")}, ValueError, "Build a map for each"),
        ({"rank": 0}, ValueError, "at least 1"),
        ({"key": "seed"}, TypeError, "one JAX key"),
        ({"x": X[:1]}, ValueError, "at least 2"),
        ({"x": X[0, 0]}, ValueError, r"x\[:, None\]"),
        ({"x": (X, X)}, TypeError, "one input"),
        ({"kernel_fn": lambda *args: 0}, TypeError, "`stax` network"),
        ({"kernel_fn": CONV.kernel_fn}, ValueError, "Flatten or GlobalAvgPool"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        nb.feature_map(**{"kernel_fn": POOLED.kernel_fn, "x": X, "get": "ntk"} | changes)


def test_misuse():
    with pytest.raises(ValueError, match=r"built for examples of shape \(6, 2\)"):
        built(POOLED)(X[:, :5])
    with pytest.raises(TypeError, match="Build the map first"):
        jax.jit(lambda x: nb.feature_map(POOLED.kernel_fn, x, "ntk"))(X)


@both
def test_whitening_adds_no_more_error_than_the_rounding_of_its_input(network):
    """The smallest features are differences of large terms, and regression depends on them."""
    x = 2 + np.random.default_rng(0).normal(size=(1200, 6, 2)).astype(np.float32)
    todo = nb.feature_map(network.kernel_fn, x, "nngp", rank=256)._steps
    last = max(i for i, step in enumerate(todo) if isinstance(step, steps.Whiten))
    kernels, found = (
        np.asarray(jax.jit(steps.run)(todo[:end], steps.Features(x[:64])).nngp)
        for end in (last, last + 1)
    )
    matrix = np.asarray(todo[last].nngp, float)
    rounding = (np.spacing(kernels).astype(float) ** 2 / 12) @ matrix**2
    assert np.mean((found - kernels @ matrix) ** 2) < 4 * rounding.mean()
