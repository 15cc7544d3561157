"""Each error of the options, the scheduler, `matvec` and `sweep` advises something that works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close
from support.kernels import examples

import ntkbatch as nb

X, LARGE, WIDE = examples(6, 3) + 4, examples(128, 3) + 4, examples(4, 4096) + 4
INTEGERS = np.full((2, 3), 2**40)
GRID = {"scale": [1.0, 2.0]}


def product(x1, x2, get=None):
    return x1 @ (x1 if x2 is None else x2).T


def in_numpy(x1, x2):
    return np.asarray(x1) @ np.asarray(x2).T


def centred(x1, x2):
    return jnp.dot(x1 + x1.mean(0, keepdims=True), x2.T)


def costly(x1, x2):
    return jnp.cumsum(x1[:, None] * x2[None], -1)[..., -1]


def with_axes(x1, x2):
    return product(x1, x2)[..., None] * jnp.ones((1, 1, 3))


def run(function=product, x=X, **options):
    """The kernel over its right value."""
    result = nb.batch(function, **{"device_count": 1} | options)(x, x)
    return np.asarray(result[...]) / function(x, x)


def times(function, v):
    return nb.batch(function, device_count=1).matvec(X, X, v) / product(X, X).sum(1)


def scaled(scale):
    return lambda x1, x2, get: scale * product(x1, x2)


def sweep(make=scaled, grid=GRID, **options):
    """The last point over its right value."""
    return nb.sweep(make, grid, X, device_count=1, **options)[-1] / (2 * product(X, X))


def ragged(scale):
    return lambda *args: scaled(scale)(*args).reshape(6, 6, *[1] * int(scale))


def mapped(values, **options):
    def kernel(scale):
        batched = nb.batch(lambda a, b, s: s * product(a, b), device_count=1, **options)
        return batched(LARGE, LARGE, scale)

    return jax.vmap(kernel)(jnp.ones(values)) / product(LARGE, LARGE)[None]


def needed(call):
    with pytest.raises(nb.MemoryBudgetError) as caught:
        call()
    return caught.value.needed_bytes


def one_device():
    return jax.make_mesh((1,), ("tiles",))


# The advice, what brings it on, and the calls that follow it.
TABLE = [
    ('"2GiB" or "500 MB"', lambda: run(memory_limit="lots"), [lambda: run(memory_limit="500 MB")]),
    ("0 lets the scheduler", lambda: run(batch_size=-1), [lambda: run(batch_size=0)]),
    ("-1 uses every", lambda: run(device_count=0.5), [lambda: run(device_count=-1)]),
    ('or "auto"', lambda: run(progress="loud"), [lambda: run(progress="auto")]),
    ("mean 'whole'", lambda: run(strategy="hole"), [lambda: run(strategy="whole")]),
    ("jax.make_mesh", lambda: run(mesh=1), [lambda: run(mesh=one_device())]),
    (
        "only one of the two",
        lambda: run(mesh=one_device(), device_count=2),
        [lambda: run(device_count=2)],
    ),
    ("Lower it", lambda: run(device_count=99), [run]),
    (
        'or "jit-before-batch"',
        lambda: run(out="k.zarr", strategy="whole"),
        [lambda: run(out="k.zarr", strategy="jit-before-batch")],
    ),
    ("leave out batch_size=2", lambda: run(centred, batch_size=2), [lambda: run(centred)]),
    (
        '"auto" or "batch-only"',
        lambda: run(in_numpy, strategy="whole"),
        [lambda: run(in_numpy), lambda: run(in_numpy, strategy="batch-only")],
    ),
    (
        "store_on_device=False",
        lambda: run(x=LARGE, memory_limit="48KiB"),
        [
            lambda: run(x=LARGE, memory_limit="48KiB", store_on_device=False),
            lambda: run(x=LARGE, memory_limit="48KiB", out="k.zarr"),
        ],
    ),
    (
        "fewer values at once",
        lambda: mapped(8, memory_limit="256KiB"),
        [lambda: mapped(2, memory_limit="256KiB")],
    ),
    (
        'use strategy="auto"',
        lambda: run(costly, WIDE, memory_limit="200KiB", strategy="whole"),
        [lambda: run(costly, WIDE, memory_limit="200KiB")],
    ),
    (
        "Raise `memory_limit` to at least",
        lambda: run(x=WIDE, memory_limit="8KiB"),
        [lambda: run(x=WIDE, memory_limit=needed(lambda: run(x=WIDE, memory_limit="8KiB")))],
    ),
    (
        "Convert it to floating point",
        lambda: nb.batch(lambda a, b: jnp.dot(a, b.T), device_count=1)(INTEGERS, INTEGERS),
        [lambda: run(x=INTEGERS.astype("float32"))],
    ),
    ("a row for each", lambda: times(product, np.ones(5)), [lambda: times(product, np.ones(6))]),
    ("axes in pairs", lambda: times(with_axes, np.ones(6)), [lambda: times(product, np.ones(6))]),
    ("must map keywords", lambda: sweep(grid=[2.0]), [sweep]),
    ("at least one value", lambda: sweep(grid={"scale": []}), [lambda: sweep(grid={"scale": [2]})]),
    ("a network or a `kernel_fn`", lambda: sweep(lambda scale: scale), [sweep]),
    ("one of the two", lambda: sweep(out="k.zarr", reduce=abs), [lambda: sweep(reduce=abs)]),
    ("with `reduce`", lambda: sweep(ragged), [lambda: sweep(ragged, reduce=jnp.squeeze)]),
]


@pytest.mark.parametrize(("advice", "mistake", "remedies"), TABLE, ids=[row[0] for row in TABLE])
def test_the_advice_works(advice, mistake, remedies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError, OverflowError, MemoryError)) as caught:
        mistake()
    assert advice in str(caught.value)
    for remedy in remedies:
        ratio = np.asarray(remedy())
        assert_close(ratio, np.ones(ratio.shape))
