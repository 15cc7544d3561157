"""What a network is lowered to, and what its plan says where that is not the fastest way."""

import re

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax

DENSE, RELU, FLATTEN = stax.Dense(4, 1.3, 0.2), stax.Relu(), stax.Flatten()
CONV, GLOBAL = stax.Conv(4, (3, 3), padding="SAME"), stax.GlobalAvgPool()
CIRCULAR, POOL = stax.Conv(4, (3, 3), padding="CIRCULAR"), stax.AvgPool((2, 2), (2, 2))
OWN = stax.Elementwise(nngp_fn=lambda cov, q1, q2: cov**3)
LOCAL = stax.ConvLocal(4, (3, 3), padding="SAME")
PRODUCT = stax.FanOut(2), stax.parallel(DENSE, DENSE), stax.FanInProd()
X = np.random.default_rng(0).standard_normal((3, 4, 4, 2)).astype(np.float32)


def added(*branches):
    return stax.FanOut(len(branches)), stax.parallel(*branches), stax.FanInSum()


def plan_of(layers, x=X):
    return nb.batch(stax.serial(*layers).kernel_fn, device_count=1).plan(x, None, "ntk")


# name: (layers, backend, what the reason says)
OBSTACLES = {
    "activation": ((CONV, RELU, CONV, OWN, GLOBAL), "xla", "Elementwise at serial[3] rules out"),
    "in a repeat": (
        (CONV, RELU, stax.repeat(stax.serial(CONV, OWN), 3), FLATTEN),
        "xla",
        "Elementwise at serial[2].repeat.serial[1] rules out",
    ),
    "in a branch": (
        (CONV, *added(stax.Identity(), stax.serial(RELU, CONV, OWN, CONV)), GLOBAL),
        "xla",
        "Elementwise at serial[2].parallel[1].serial[2] rules out",
    ),
    "pool in a branch": (
        (CONV, *added(stax.serial(POOL, CONV), stax.serial(CONV, POOL)), GLOBAL),
        "xla",
        "AvgPool at serial[2].parallel[0].serial[0] rules out",
    ),
    "wrapping pool": (
        (CONV, RELU, stax.AvgPool((3, 3), padding="CIRCULAR"), CONV, FLATTEN),
        "xla",
        "AvgPool at serial[2] rules out",
    ),
    "mixed padding": (
        (CONV, RELU, CIRCULAR, RELU, CONV, GLOBAL),
        "xla",
        "Conv at serial[2] rules out",
    ),
    "after the images": (
        (CONV, GLOBAL, DENSE, RELU, DENSE, OWN, DENSE),
        "native+reference",
        "Elementwise at serial[5] rules out",
    ),
    "no program": ((CONV, RELU, LOCAL, FLATTEN), "reference", "ConvLocal at serial[2] has no"),
    "no program in a branch": (
        (CONV, FLATTEN, DENSE, *added(DENSE, stax.serial(RELU, DENSE, *PRODUCT))),
        "native+reference",
        "FanInProd at serial[4].parallel[1].serial[4] has",
    ),
    "spatial output": ((CONV, RELU), "reference", "Relu at serial[1] leaves spatial axes"),
    "several outputs": (
        (CONV, FLATTEN, stax.FanOut(2), stax.parallel(DENSE, DENSE)),
        "native+reference",
        "FanOut at serial[2] leads to several outputs",
    ),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_the_layer_that_leaves_the_fast_path_is_named(name):
    layers, backend, cause = OBSTACLES[name]
    traits = stax.serial(*layers).kernel_fn._traits(X)
    assert traits.backend == backend and cause in traits.reason


def test_plans_and_refusals_name_it():
    layers, _, cause = OBSTACLES["spatial output"]
    assert cause in plan_of(layers).reason
    layers = OBSTACLES["after the images"][0]
    with pytest.raises(ValueError, match=re.escape("cannot serve Elementwise at serial[5]")):
        stax.serial(*layers).kernel_fn(X, backend="native")
    assert "rules out" not in plan_of((CONV, RELU, GLOBAL)).reason


@pytest.mark.parametrize("backend", ["native", "xla", "reference"])
def test_flatten_first_computes_nothing_for_each_position(backend):
    x, mlp = jax.ShapeDtypeStruct((5, 6, 7, 3), np.float32), (DENSE, RELU, DENSE)

    def shapes(layers, x):
        def loss(x):
            return stax.serial(*layers).kernel_fn(x, None, "ntk", backend=backend).sum()

        return set(re.findall(r"f32\[([\d,]+)\]", str(jax.make_jaxpr(jax.grad(loss))(x))))

    found = shapes((FLATTEN, *mlp), x)
    assert "5,126" in found
    assert not [shape for shape in found if re.search("5,5.*(6,7|42)", shape)]


@unoptimized()
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_flatten_first_gives_what_the_positions_would(backend):
    first = stax.Dense(4, 1.3, 0.2, channel_axis=1, parameterization="standard")
    start = stax.serial(first, stax.DotGeneral(rhs=0.7, channel_axis=1))
    rest = stax.serial(FLATTEN, DENSE, RELU)
    found = stax.serial(start, rest).kernel_fn(X, X[:2], backend=backend)
    right = rest.kernel_fn(start.kernel_fn(X, X[:2]))
    for name in ("nngp", "ntk", "cov1", "cov2"):
        assert_close(getattr(found, name), getattr(right, name), 1e-5)


@unoptimized()
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_flatten_first_with_a_mask(backend):
    x = np.where(X > 0.5, -9, X) * np.float32([1, 1, 0]).reshape(3, 1, 1, 1)
    x[2] = -9

    def ntk(*first, x=x):
        kernel_fn = stax.serial(*first, DENSE, RELU, DENSE).kernel_fn
        return kernel_fn(x, None, "ntk", mask_constant=-9, backend=backend)

    right = ntk(x=x.reshape(3, -1))
    assert_close(ntk(FLATTEN), right, 1e-5)
    assert_close(ntk(stax.Identity(), FLATTEN), right, 1e-5)


def test_data_that_a_gradient_closes_over_is_not_evaluated_by_the_compiler():
    x = np.float32([[3.0, -12345.0], [0.5, 2.0]])

    def loss(w):
        return stax.Dense(1, w).kernel_fn(x, None, "nngp").sum()

    compiled = jax.jit(jax.grad(loss)).lower(1.0).compile()
    numbers = set(re.findall(r"-?12345\b", compiled.as_text()))
    assert numbers == {"-12345"}  # The range check would have left its magnitude.
    assert_close(compiled(1.0), (x @ x.T).sum(), 1e-5)
