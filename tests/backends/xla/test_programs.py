"""The loop over blocks, and the XLA stages under transformations."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support.agreement import assert_close
from support.compiling import unoptimized
from support.kernels import examples

from ntkbatch import stax
from ntkbatch._backends import dispatch
from ntkbatch._backends.protocol import Workload
from ntkbatch._backends.xla import backend as xla
from ntkbatch._backends.xla import blocks
from ntkbatch._program import ops, structure

RELU = ops.ABRelu(0.0, 1.0)


@pytest.fixture(autouse=True)
def quick():
    with unoptimized():
        yield


def affine(w_var=2.0, window=None):
    return ops.Affine(w_var, 0.1, w_var, 0.1, window)


def ntk(program, x1, x2=None, backend="xla"):
    return dispatch.kernels(program, x1, x2, backend=backend, ntk=True, platform="cpu")[1]


def mlp(w_var=2.0, depth=3):
    return (*(affine(w_var), RELU) * depth, affine(w_var))


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (4, 3), (7, 2)])
@pytest.mark.parametrize("n2", [None, 9])
def test_blocks_cover_ragged_sets(shape, n2):
    x1, x2 = examples(7, 3), n2 and examples(n2, 3, seed=1)
    other = x1 if x2 is None else x2
    weights = examples(7, len(other), seed=2)

    def product(x1):
        whole = blocks.over_pairs(
            lambda a, b: (a[:, None] * b[None]).sum(-1), x1, x2, 0 * weights, shape
        )
        return jnp.sum(whole * weights), whole

    gradient, whole = jax.jit(jax.grad(product, has_aux=True))(x1)
    assert_close(whole, x1 @ other.T)
    assert_close(gradient, (weights + weights.T if x2 is None else weights) @ other)


def test_one_triangle_skips_the_blocks_below_the_diagonal():
    x = examples(20, 3)
    traced = jax.make_jaxpr(
        lambda x: blocks.over_pairs(lambda a, b: a @ b.T, x, None, jnp.zeros((20, 20)), (2, 2))
    )(x)
    assert [e.params["length"] for e in traced.eqns if e.primitive.name == "scan"] == [55]


def test_small_blocks_give_the_same_kernel_and_variances(monkeypatch):
    conv, pool = affine(window=ops.Window((3,), (1,), "SAME")), ops.Window((2,), (1,), "SAME")
    program = (*(conv, ops.AvgPool(pool), RELU) * 2, ops.GlobalAvgPool())
    x = examples(7, 4, 2)

    def kernels():
        nngp, ntk = dispatch.kernels(program, x, None, backend="xla", ntk=True, platform="cpu")
        return nngp, ntk, dispatch.variances(program, x, backend="xla", platform="cpu")

    whole = jax.jit(lambda: kernels())()
    monkeypatch.setattr(xla, "_CPU_ENTRIES", 6 * 4**2)
    assert_close(jax.jit(lambda: kernels())(), whole)
    assert_close(whole[2], whole[0].diagonal())
    assert_close(jax.jit(ntk)(program, x[:5], x[3:]), whole[1][:5, 3:])


def test_the_form_for_accelerators_gives_the_same_kernel():
    conv = affine(window=ops.Window((3, 2), (1, 1), "SAME"))
    program, x = (conv, RELU, conv, ops.Flatten()), examples(3, 4, 5, 2)
    found = jax.jit(lambda x: xla._kernels(program, x, None, True, "gpu")[1])(x)
    assert_close(found, jax.jit(ntk)(program, x))


def test_the_program_does_not_grow_with_depth():
    def lines(depth):
        block = (ops.Sum(((RELU, affine(0.5)) * depth, ())), RELU, affine(1.0))
        program = structure.fold((affine(), *block * depth), (), np.float32)
        return jax.jit(ntk).lower(program, examples(3, 2)).as_text().count("\n")

    assert lines(32) == lines(3)


def test_loops_keep_each_coefficient_in_its_place():
    def residual(i):
        return ops.Sum(((RELU, affine(1 + i), RELU, affine(0.3), RELU, affine(2 / (1 + i))), ()))

    program, x = (affine(), *map(residual, range(2))), examples(3, 4)
    (_, loop) = structure.fold(program, (), np.float32)
    (inner,) = loop.body[0].branches[0]
    np.testing.assert_allclose(inner.body[1].w_var, [[1, 0.3, 2], [2, 0.3, 1]])
    assert_close(
        jax.jit(ntk)(program, x),
        jax.jit(xla._kernels, static_argnums=(3, 4))(program, x, None, True, "cpu")[1],
    )


def test_a_sweep_shares_the_input_product():
    x, values = examples(5, 64), np.linspace(1, 2, 3, dtype="float32")
    sweep = jax.jit(jax.vmap(lambda w, x: ntk(mlp(w), x), (0, None)))
    (product,) = [s for s in sweep.lower(values, x).as_text().splitlines() if "dot_general" in s]
    assert product.endswith("-> tensor<5x5xf32>") and "HIGHEST" in product
    assert_close(sweep(values, x)[2], jax.jit(ntk)(mlp(2.0), x))


@pytest.mark.parametrize("mapped", ["examples", "coefficients"])
def test_inside_shard_map(mapped, monkeypatch):
    monkeypatch.setattr(xla, "_CPU_ENTRIES", 4)
    home = (
        jax if hasattr(jax, "shard_map") else importlib.import_module("jax.experimental.shard_map")
    )
    mesh = Mesh(jax.devices("cpu")[:2], ("i",))
    x, values = examples(6, 3), np.array([1.5, 2.5], "float32")

    def local(w, x1):
        # The first layer is the same everywhere, so only the loop makes the carry vary.
        return ntk((affine(), *(RELU, affine(w[0])) * 2), x1, jnp.asarray(x))

    split, shared = PartitionSpec("i"), PartitionSpec()
    specs = (shared, split) if mapped == "examples" else (split, shared)
    found = jax.jit(home.shard_map(local, mesh=mesh, in_specs=specs, out_specs=split))(values, x)
    parts = [values] if mapped == "examples" else [values, values[1:]]
    assert_close(found, np.concatenate([jax.jit(local)(w, x) for w in parts]))


def test_choice_says_why():
    workload = Workload((4,), np.dtype("float32"), "gpu", True)
    backend, reason, _ = dispatch.choose(mlp(), workload, "auto", {})
    assert backend.name == "xla" and "GPU" in reason
    with pytest.raises(ValueError, match=r"cannot serve.*run on CPUs"):
        dispatch.choose(mlp(), workload, "native", {})
    kernel_fn, x = stax.Dense(1).kernel_fn, np.ones((2, 5, 4), "float32")
    assert kernel_fn._traits(x).backend == "reference"
    with pytest.raises(ValueError, match=r"cannot serve.*Flatten"):
        kernel_fn(x, backend="xla")


def test_a_large_triangle_compiles_and_is_symmetric():
    kernel_fn, x = stax.Dense(1).kernel_fn, np.random.default_rng(0).standard_normal((1100, 3))
    kernel = np.asarray(kernel_fn(x, None, "nngp", backend="xla"))
    np.testing.assert_array_equal(kernel, kernel.T)
    np.testing.assert_allclose(kernel, x @ x.T / 3, atol=1e-5)
