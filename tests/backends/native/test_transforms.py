import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support import native, programs
from support.agreement import assert_close
from support.kernels import examples, program_bytes
from support.programs import FLATTEN, GLOBAL, PROGRAMS, RELU, conv, dense, pool

from ntkbatch._program import ops

W = np.linspace(0.8, 1.5, 8, dtype=np.float32)


def network(w, kind):
    if kind == "dense":
        return (FLATTEN, dense(w), RELU, dense(w))
    return (conv(w=w), RELU, GLOBAL, dense(w))


def ntk(w, x1, x2, kind="pooled"):
    return native.kernels(network(w, kind), x1, x2, ntk=True)[1]


def right(w, x1, x2, kind="pooled"):
    return programs.kernels(network(float(w), kind), x1, x2)[1]


@pytest.mark.parametrize("kind", ["dense", "pooled"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_nested_vmaps_of_every_operand(kind, symmetric):
    x1, x2 = examples(2, 3, 3, 2, 2), examples(4, 5, 3, 2, 2, seed=1)
    function = functools.partial(ntk, kind=kind)
    function = jax.vmap(jax.vmap(function, (0, None, None)), (None, 0, None))
    if not symmetric:
        function = jax.vmap(function, (None, None, 0))
    actual = jax.jit(jax.vmap(function, (1, None, None)))(
        W.reshape(4, 2), x1, None if symmetric else x2
    )
    expected = [
        [[[right(w, a, b, kind) for w in ws] for a in x1] for b in ([None] if symmetric else x2)]
        for ws in W.reshape(4, 2).T
    ]
    assert_close(actual, np.reshape(expected, actual.shape), 1e-5)


def test_one_vmap_of_several_operands():
    x = examples(8, 3, 3, 2, 2)
    actual = jax.vmap(ntk, (0, 0, None))(W, x, x[0])
    assert_close(actual, [right(w, a, x[0]) for w, a in zip(W, x, strict=True)], 1e-5)


def test_vmap_of_variances():
    x = examples(2, 3, 3, 2, 2)
    function = jax.vmap(lambda w, x: native.variances(network(w, "pooled"), x), (0, None))
    expected = [
        [np.diag(programs.kernels(network(float(w), "pooled"), a)[0]) for w in W] for a in x
    ]
    assert_close(jax.vmap(function, (None, 0))(W, x), expected, 1e-5)


def test_a_sweep_longer_than_the_scratch_holds_at_once():
    def program(w):
        return (*[dense(w), RELU] * 30, dense(w))

    x, ws = examples(3, 5), np.linspace(1.3, 1.5, 40, dtype=np.float32)
    actual = jax.jit(jax.vmap(lambda w: native.kernels(program(w), x, None, ntk=False)[0]))(ws)
    assert_close(actual, [programs.kernels(program(float(w)), x)[0] for w in ws], 1e-5)


@pytest.mark.parametrize("transform", ["scan", "pmap", "shard_map"])
def test_every_device_at_once_with_more_workers_than_threads(transform, monkeypatch):
    monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda: 16)
    x, devices = examples(20, 6, 6, 2), jax.local_devices(backend="cpu")
    function = functools.partial(ntk, x1=x, x2=x[:9])
    if transform == "scan":
        actual = jax.lax.map(function, W)
    elif transform == "pmap":
        actual = jax.pmap(function, devices=devices)(W)
    else:
        if hasattr(jax, "shard_map"):
            shard_map = jax.shard_map
        else:
            from jax.experimental.shard_map import shard_map
        spec, mesh = PartitionSpec("w"), Mesh(devices, ("w",))
        actual = jax.jit(shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec))(W)
    assert_close(actual, [right(w, x, x[:9]) for w in W], 1e-5)


def test_the_program_does_not_grow_with_depth():
    def equations(depth):
        def function(w, x):
            ones = jnp.ones(depth)
            body = (dense(w * ones, ones), ops.ABRelu(0 * ones, ones))
            return native.kernels((ops.Loop(body, depth),), x, None, ntk=True)

        return len(jax.make_jaxpr(function)(1.0, examples(2, 3)).eqns)

    assert equations(1000) == equations(3)


def bytes_for(program, n1, n2, shape):
    x1, x2 = (jax.ShapeDtypeStruct((n, *shape), np.float32) for n in (n1, n2))
    return program_bytes(lambda a, b: native.kernels(program, a, b, ntk=True)[1], x1, x2)


@pytest.mark.parametrize("name", ["dense", "flat", "myrtle"])
def test_scratch_is_counted_and_stops_growing_and_an_unused_nngp_is_not_stored(name):
    program, shape = PROGRAMS[name]
    scratch = [bytes_for(program, n, n, shape) - 4 * n * n for n in (4096, 8192)]
    assert 10_000 < scratch[0] == scratch[1]


def test_tight_limits_hold_on_many_cores(monkeypatch):
    monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda: 64)
    assert bytes_for((*[conv(), RELU] * 3, GLOBAL, dense()), 8, 16, (8, 8, 1)) < 2**20
    myrtle = (*[*[conv(), RELU] * 3, pool()] * 3, pool(), pool(), FLATTEN, dense())
    assert bytes_for(myrtle, 512, 512, (32, 32, 3)) < 64 * 2**20
