import functools

import jax
import numpy as np
import pytest
from support import native, programs
from support.agreement import TOLERANCE, assert_close
from support.programs import FLATTEN, GLOBAL, PROGRAMS, RELU, conv, dense, pool

from ntkbatch._program import ops


def examples(n, shape, seed=0):
    return np.random.default_rng(seed).standard_normal((n, *shape)).astype(np.float32)


@functools.cache
def expected(name, n):
    program, shape = PROGRAMS[name]
    return programs.kernels(program, examples(n, shape))


def every_job(program, x, split):
    """One compiled call of every kind."""

    def run(x):
        return (
            native.kernels(program, x, None, ntk=True),
            native.kernels(program, x[:split], x[split:], ntk=True),
            native.kernels(program, x[split:], x[:split], ntk=False)[0],
            native.variances(program, x),
        )

    return jax.jit(run)(x)


def check_every_job(program, x, split, kernels):
    whole, block, nngp_alone, variances = every_job(program, x, split)
    tolerance = TOLERANCE[x.dtype.name]
    for actual, part, right in zip(whole, block, kernels, strict=True):
        assert_close(actual, right, tolerance)
        assert_close(part, right[:split, split:], tolerance)
        np.testing.assert_array_equal(actual, np.asarray(actual).T)
    assert_close(nngp_alone, kernels[0][split:, :split], tolerance)
    assert_close(variances, np.diag(kernels[0]), tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_instruction_set_matches_the_definition(name, dtype, instruction_sets):
    program, shape = PROGRAMS[name]
    for _ in instruction_sets():
        check_every_job(program, examples(21, shape).astype(dtype), 2, expected(name, 21))


@pytest.mark.parametrize(
    ("program", "shape", "n", "split"),
    [
        ((dense(), RELU, dense()), (3,), 1150, 101),
        ((dense(), RELU, dense()), (4099,), 131, 67),
        ((conv((2,)), RELU, FLATTEN), (2, 600), 75, 37),
        ((conv((2,)), RELU, GLOBAL), (2, 600), 75, 37),
    ],
)
def test_sets_of_several_blocks(program, shape, n, split, monkeypatch):
    monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda: 5)
    x = examples(n, shape)
    check_every_job(program, x, split, programs.kernels(program, x))


@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
@pytest.mark.parametrize("shape", [(12, 10, 1), (130, 1)])
def test_threads_that_share_one_pair(shape, padding, monkeypatch):
    monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda: 5)
    rank = len(shape) - 1
    block = (conv((3,) * rank, padding), RELU)
    program = (*block, pool((3,) * rank, (2,) * rank), *block, GLOBAL, dense(), RELU)
    x = examples(2, shape)
    check_every_job(program, x, 1, programs.kernels(program, x))


@pytest.mark.parametrize("name", ["dense", "flat", "myrtle"])
@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (1, 1)])
def test_the_smallest_sets(name, sizes):
    program, shape = PROGRAMS[name]
    x, (n1, n2) = examples(21, shape), sizes
    _, ntk = native.kernels(program, x[:n1], x[:n2], ntk=True)
    np.testing.assert_allclose(ntk, expected(name, 21)[1][:n1, :n2], rtol=1e-5)
    assert ntk.shape == sizes


def test_loops_read_each_turn_of_their_coefficients():
    w = np.linspace(1.0, 1.6, 6).reshape(2, 3)
    inner = ops.Loop((ops.ABRelu(0 * w, 1 + 0 * w), conv(w=w, b=w / 9)), 3)
    looped = (conv(), ops.Loop((ops.Sum(((inner,), ())), dense(w[:, 0], w[:, 1])), 2), FLATTEN)
    plain = [conv()]
    for row in w:
        branch = tuple(op for value in row for op in (RELU, conv(w=value, b=value / 9)))
        plain += [ops.Sum((branch, ())), dense(row[0], row[1])]
    x = examples(3, (3, 4, 2))
    check_every_job(looped, x, 1, programs.kernels((*plain, FLATTEN), x))


@pytest.mark.parametrize(
    ("program", "shape", "words"),
    [
        ((conv((3, 3, 3)), GLOBAL), (4, 4, 4, 1), "two spatial axes"),
        ((conv(), RELU), (4, 4, 1), "Flatten or GlobalAvgPool"),
        ((conv(), ops.Sum(((pool(),), (pool(),))), FLATTEN), (4, 4, 1), "inside a branch"),
        ((conv(), conv(padding="CIRCULAR"), GLOBAL), (4, 4, 1), "mix CIRCULAR"),
        ((conv(), pool((3, 3), padding="CIRCULAR"), FLATTEN), (4, 4, 1), "wraps around"),
        (
            (ops.Sum(((conv(strides=(2, 2)),), (conv(padding="VALID"),))), GLOBAL),
            (4, 4, 1),
            "equal strides",
        ),
    ],
)
def test_refusals_say_why(program, shape, words):
    assert words in native.obstacle(program, shape, "float32")
    with pytest.raises(ValueError, match=words):
        native.kernels(program, examples(2, shape), None, ntk=True)
