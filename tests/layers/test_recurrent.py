"""The RNN, against its recursion in NumPy and against wide finite networks."""

import itertools

import jax
import numpy as np
import pytest
from support.activations import ACTIVATIONS
from support.agreement import assert_close
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

GET = ("nngp", "ntk")
W, U, B = 1.3, 0.9, 0.2
thorough = pytest.mark.thorough

X = np.random.default_rng(0).normal(size=(5, 5, 3)).astype(np.float32)
# Padded at the end, at the start, in between, not at all, and wholly.
PADDED = X.copy()
PADDED[0, 3:] = PADDED[1, :3] = PADDED[2, 1:3] = PADDED[4] = np.nan


def rnn(activation=None, width=1, **options):
    return stax.RNN(width, activation or stax.Relu(), W, U, B, **options)


def relu(cov, q1, q2):
    t = np.arccos(np.clip(cov / np.sqrt(q1 * q2), -1, 1))
    value = np.sqrt(q1 * q2) * np.sin(t) + (np.pi - t) * cov
    return value / (2 * np.pi), (np.pi - t) / (2 * np.pi)


def recursion(x, depth=1):
    """The NNGP and the NTK of stacked Relu RNNs, as (example, example, time, time)."""
    steps = [(i, t) for i, t in np.ndindex(x.shape[:2]) if not np.isnan(x[i, t]).all()]
    before = {b: a for a, b in itertools.pairwise(steps) if a[0] == b[0]}
    pairs = [(a, a) for a in steps] + list(itertools.permutations(steps, 2))
    x = x.astype(float)
    inputs = {(a, b): (x[a] @ x[b] / x.shape[-1], 0) for a, b in pairs}
    for _ in range(depth):
        s, states = {}, {}
        for a, b in pairs:
            nngp, ntk = states.get((before.get(a), before.get(b)), (0, 0))
            s[a, b] = W**2 * nngp + U**2 * inputs[a, b][0] + B**2
            value, slope = relu(s[a, b], s[a, a], s[b, b])
            states[a, b] = value, slope * (s[a, b] + W**2 * ntk + U**2 * inputs[a, b][1])
        inputs = states
    kernels = np.zeros((2, len(x), len(x), x.shape[1], x.shape[1]))
    for ((i, t), (j, s)), values in inputs.items():
        kernels[:, i, j, t, s] = values
    return kernels


def last_states(x, depth=1):
    end, rows = x.shape[1] - 1 - np.isnan(x[:, ::-1, 0]).argmin(1), np.arange(len(x))
    return recursion(x, depth)[:, rows[:, None], rows, end[:, None], end]


def kernels(net, x1, x2=None, **options):
    constant = np.nan if np.isnan(x1).any() else None
    return np.stack(net.kernel_fn(x1, x2, GET, mask_constant=constant, **options))


@pytest.mark.parametrize(
    ("x", "depth"),
    [(PADDED, 1), (X, 2), *(pytest.param(*case, marks=thorough) for case in [(X, 1), (PADDED, 2)])],
)
@unoptimized()
def test_the_last_state(x, depth):
    net = stax.serial(*[rnn(return_sequences=True)] * (depth - 1), rnn())
    assert_close(kernels(net, x, x[1:4]), last_states(x, depth)[:, :, 1:4], 1e-5)


@pytest.mark.parametrize("x", [PADDED, pytest.param(X, marks=thorough)])
@unoptimized()
def test_all_states(x):
    assert_close(kernels(rnn(return_sequences=True), x), recursion(x), 1e-5)


@thorough
@pytest.mark.parametrize("first", [stax.Identity(), rnn(return_sequences=True)])
@unoptimized()
def test_sets_of_unequal_length_equal_padded_ones(first):
    padded = X.copy()
    padded[3:, 2:] = np.nan
    expected = last_states(padded, 1 + isinstance(first, stax.RNN))[:, :3, 3:]
    assert_close(kernels(stax.serial(first, rnn()), X[:3], X[3:, :2]), expected, 1e-5)


@thorough
@pytest.mark.parametrize("return_sequences", [False, True])
@unoptimized()
def test_the_covariances_within_each_set(return_sequences):
    layer, options = rnn(return_sequences=return_sequences), {"mask_constant": np.nan}
    expected = (recursion if return_sequences else last_states)(PADDED)[0]
    k = layer.kernel_fn(PADDED[:2], PADDED[2:], diagonal_batch=False, **options)
    assert_close((k.cov1, k.cov2), (expected[:2, :2], expected[2:, 2:]), 1e-5)
    assert_close(layer.kernel_fn(PADDED, **options).cov1, np.einsum("ii...->i...", expected), 1e-5)


@pytest.mark.parametrize("activation", [stax.Relu(), pytest.param(stax.Erf(b=3), marks=thorough)])
def test_equal_and_nearly_equal_sequences(activation):
    """One sequence padded in two ways, and another that differs from it only in its far past."""
    x = np.full((3, 44, 8), np.nan, np.float32)
    x[0, :40] = x[1, 4:] = x[2, 2:42] = np.random.default_rng(1).normal(size=(40, 8))
    x[2, 2:30] *= -1
    net = stax.serial(stax.RNN(1, activation, 0.9), stax.Dense(1))
    with compat.enable_x64(True), unoptimized():
        exact = kernels(net, x)
    found = kernels(net, x)
    assert_close(found, exact, 1e-5)
    assert_close(found[:, 0, 1], found[:, 0, 0], 3e-7)


@thorough
@pytest.mark.parametrize("name", ACTIVATIONS)
@unoptimized()
def test_every_activation_takes_a_step_as_after_a_dense_layer(name):
    """With a blank sequence, a blank step and two opposite sequences."""
    activation, x = ACTIVATIONS[name](stax), X[:4, :2] / 2
    x[1, 0], x[2], x[3] = 0, -x[0], 0
    with compat.enable_x64(True):
        first, second = (stax.Dense(1, 0.8).kernel_fn(x[:, t]) for t in (0, 1))
        state = stax.serial(activation, stax.Dense(1, 0.6)).kernel_fn(first)
        both = {m: getattr(state, m) + getattr(second, m) for m in (*GET, "cov1")}
        expected = activation.kernel_fn(second.replace(**both), None, GET)
    assert_close(kernels(stax.RNN(1, activation, 0.6, 0.8), x), np.stack(expected), 1e-5)


def wide(name, width):
    def recurrent(activation, every=False):
        return rnn(activation, width, return_sequences=every)

    layers = {
        "last": [recurrent(stax.Relu())],
        "stacked": [stax.Dense(width, 1.1, 0.3), recurrent(stax.Erf(), True), recurrent(None)],
        "pooled": [recurrent(stax.Relu(), True), stax.GlobalAvgPool()],
        "flat": [recurrent(stax.Gelu(), True), stax.LayerNorm(), stax.Flatten()],
        "normalized": [recurrent(stax.Relu()), stax.LayerNorm()],
    }[name]
    return stax.serial(*layers, stax.Dense(1))


@pytest.mark.parametrize(
    "name",
    [
        "last",
        *(pytest.param(n, marks=thorough) for n in ("stacked", "pooled", "flat", "normalized")),
    ],
)
def test_wide_finite_networks_agree(name):
    net = wide(name, 256)

    def sample(key):
        params = net.init_fn(key, X.shape)[1]
        apply = stax.unmask_fn(net.apply_fn)
        slopes = jax.jacrev(lambda p: apply(p, PADDED[:4], mask_constant=np.nan)[:, 0])(params)
        grams = [j.reshape(4, -1) @ j.reshape(4, -1).T for j in jax.tree.leaves(slopes)]
        return grams[-1], sum(grams)  # The last weights' share is the NNGP.

    samples = np.array(jax.lax.map(sample, jax.random.split(jax.random.key(0), 96)))
    found, errors = samples.mean(1), samples.std(1) / 96**0.5
    with unoptimized():
        expected = kernels(net, PADDED[:4])
    assert (errors < 0.04 * expected.max((1, 2), keepdims=True)).all()
    # After a LayerNorm some entries are the same in every sample, and only rounding is left.
    assert (abs(found - expected) < np.maximum(4 * errors, 1e-5)).all()


@thorough
@unoptimized()
def test_under_batch_and_grad():
    def total(h, function=lambda f: f):
        net = stax.RNN(1, stax.Relu(), W + h, U, B - h)
        x = PADDED + h * X[::-1].astype(float)
        return function(net.kernel_fn)(x, None, "ntk", mask_constant=np.nan).sum()

    with compat.enable_x64(True):
        value, slope = jax.value_and_grad(total)(0.0, lambda f: nb.batch(f, 2))
        ahead, behind = float(total(1e-5)), float(total(-1e-5))
    assert_close(value, last_states(PADDED)[1].sum(), 1e-7)
    assert_close(slope, (ahead - behind) / 2e-5, 1e-6)


@thorough
@pytest.mark.parametrize("name", ["last", "pooled"])
def test_exports_for_any_number_of_examples(name):
    net = wide(name, 1)
    shapes = jax.export.symbolic_args_specs((X, X), ("n, ...", "m, ..."))
    function = jax.jit(lambda x1, x2: net.kernel_fn(x1, x2, GET, mask_constant=np.nan)[:])
    found = jax.export.export(function)(*shapes).call(PADDED, PADDED[:3])
    assert_close(np.stack(found), kernels(net, PADDED, PADDED[:3]), 1e-5)


def test_neither_the_program_nor_a_pair_grows_with_length():
    def compiled(length):
        x = jax.ShapeDtypeStruct((512, length, 1), np.float32)
        function = jax.jit(lambda x: rnn().kernel_fn(x, None, "ntk", mask_constant=np.nan))
        return function.lower(x)

    short, long = compiled(8), compiled(128)
    assert long.as_text().count("\n") == short.as_text().count("\n")
    with unoptimized():
        assert long.compile().memory_analysis().temp_size_in_bytes < 24 * 4 * 512**2


def test_errors():
    with pytest.raises(TypeError, match="one activation layer"):
        stax.RNN(1, np.tanh)
    with pytest.raises(ValueError, match="return_sequences=True"):
        stax.serial(rnn(), rnn()).kernel_fn(X)
    with pytest.raises(ValueError, match="pairs unequal times"):
        kernels(rnn(return_sequences=True), PADDED, diagonal_spatial=True)
