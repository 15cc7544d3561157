"""Where float32 is ill-conditioned, and inputs that are not ordinary."""

import jax
import numpy as np
import pytest
from support import native, programs
from support.agreement import assert_close
from support.programs import FLATTEN, GLOBAL, NETWORKS, PROGRAMS, RELU, SCALES, conv, dense, strokes

from ntkbatch._program import ops

KINDS = ["dense", "dense_mixed", "flat", "pooled", "pooled_mixed", "myrtle", "pooled_gelu"]


def examples(n, shape, seed=0):
    return np.random.default_rng(seed).standard_normal((n, *shape)).astype(np.float32)


def check(program, x1, x2, tolerance=1e-5):
    actual = native.kernels(program, x1, x2, ntk=True)
    for part, right in zip(actual, programs.kernels(program, x1, x2), strict=True):
        assert_close(part, right, tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_copy_gives_the_exact_diagonal(name):
    program, shape = PROGRAMS[name]
    x = examples(5, shape)
    _, ntk = native.kernels(program, x, x[::-1].copy(), ntk=True)
    right = np.diag(programs.kernels(program, x)[1])
    np.testing.assert_allclose(np.diag(ntk[:, ::-1]), right, rtol=2e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_correlations_near_one(name):
    for w, b in SCALES:
        check(NETWORKS[name](conv(w=w, b=b), dense(w, b)), strokes(4), strokes(4))


@pytest.mark.parametrize("name", NETWORKS)
def test_near_copies(name):
    x = strokes(4)
    nearby = x + np.float32([0, 1e-4, 1e-3, 1e-2]).reshape(4, 1, 1, 1) * examples(4, x.shape[1:])
    for w, b in SCALES:
        check(NETWORKS[name](conv(w=w, b=b), dense(w, b)), x, nearby)


@pytest.mark.parametrize("name", NETWORKS)
def test_scaled_copies(name):
    x = examples(1, (6, 6, 3))
    for scale in (3, 1.01, 1.0001, 0.01, -1):
        check(NETWORKS[name](conv(b=0), dense(b=0)), x, np.float32(scale) * x)


@pytest.mark.parametrize("readout", [FLATTEN, GLOBAL])
def test_a_few_doubtful_pairs_among_many_blocks(readout):
    program, x = (conv((2,), b=0), RELU, conv((2,), b=0), RELU, readout), examples(100, (2, 600))
    x[[40, 99, 98]] = 3 * x[[70, 2, 97]]
    check(program, x, None)
    check(program, x[:75], x[35:])


@pytest.mark.parametrize("b", [0.0, 0.05])
def test_parallel_and_opposite_vectors(b):
    program = (*[dense(1.5, b), RELU] * 2, dense(1.5, b))
    check(program, np.linspace(-30, 30, 100, dtype=np.float32)[:, None], None)
    x = examples(6, (40,))
    check(program, x, np.concatenate([3 * x, -x, -x + 1e-3 * examples(6, (40,), 1)]))


def test_erf_on_large_inputs():
    erf = ops.Erf(1.0, 1.0, 0.0)
    check((dense(), erf, dense(), erf, dense()), 255 * examples(4, (9,)), None)
    check((conv(), erf, conv(), erf, FLATTEN), 255 * strokes(4), None)


@pytest.mark.parametrize("name", ["dense", "flat", "pooled", "myrtle"])
def test_scales_whose_variances_could_not_be_multiplied(name):
    program, x = NETWORKS[name](conv(b=0), dense(b=0)), examples(4, (4, 4, 3))
    for scale1, scale2 in [(1e15, 1e15), (1e-13, 1e-13), (1e12, 1e-12), (1e3, 1)]:
        check(program, x[:2] * np.float32(scale1), x[2:] * np.float32(scale2))


@pytest.mark.parametrize("name", KINDS)
def test_bad_values_spoil_their_own_rows_and_columns(name, dtype, instruction_sets):
    program, shape = PROGRAMS[name]
    clean = examples(7, shape).astype(dtype)
    x = clean.copy()
    x.reshape(7, -1)[[1, 3, 6], [0, -1, 1]] = np.nan, np.inf, -np.inf
    bad = np.isin(np.arange(7), [1, 3, 6])
    for _ in instruction_sets():

        @jax.jit
        def run(x):
            triangle = native.kernels(program, x, None, ntk=True)
            rectangle = native.kernels(program, x, x, ntk=False)[0]
            return [*triangle, rectangle], native.variances(program, x)

        (matrices, variances), (right, _) = run(x), run(clean)
        np.testing.assert_array_equal(np.isnan(variances), bad)
        for actual, unspoilt in zip(matrices, right, strict=True):
            np.testing.assert_array_equal(actual, np.where(bad | bad[:, None], np.nan, unspoilt))


@pytest.mark.parametrize("name", ["dense_mixed", "pooled_mixed", "dense_gelu"])
def test_any_bad_coefficient_gives_nan(name):
    program, shape = PROGRAMS[name]
    leaves, tree = jax.tree.flatten(program)
    sets = np.where(np.eye(len(leaves)), np.nan, np.float32(leaves))

    def run(values):
        return native.kernels(tree.unflatten(list(values)), examples(2, shape), None, ntk=True)

    assert np.isnan(jax.jit(jax.vmap(run))(sets)).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", NETWORKS)
def test_parallel_patches_in_float64(name, instruction_sets):
    """Multiples of an image, and images of lone dots that differ in height."""
    x, dots = examples(1, (6, 6, 1)).astype(float), np.zeros((2, 6, 6, 1))
    dots[:, 0, 0, 0], dots[:, 5, 5, 0] = (0.3, 0.7), (1.1, 0.9)
    x = np.concatenate([x, 1.5 * x, 3 * x, dots])
    program = NETWORKS[name](conv(b=0), dense(b=0))
    for _ in instruction_sets():
        check(program, x, None, 1e-9)
