"""Every method against an explicit J J^T, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import finite
from support.agreement import assert_close

import ntkbatch as nb
from ntkbatch._empirical.methods import Recipe
from ntkbatch._empirical.problem import Settings
from ntkbatch._empirical.structured.contraction import Contraction

pytestmark = pytest.mark.usefixtures("x64")
AUTO, JACOBIAN, PRODUCTS, STRUCTURED = nb.NtkImplementation
METHODS = JACOBIAN, PRODUCTS, STRUCTURED
EXACT = 1e-12


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@functools.cache
def expected(name):
    return finite.explicit_ntk(*finite.case(name))


def with_recipe(ntk_fn, recipe, *args):
    """The NTK, split as the scheduler would split it only for a far larger network."""
    problem = ntk_fn._read(*args)
    return jax.jit(lambda p: p.solve(Settings(p._studies(), recipe))["ntk"])(problem)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        (name, method)
        if method == STRUCTURED or name in ("mlp", "wrapped", "batch_norm")
        else thorough(name, method)
        for name in finite.NETWORKS
        for method in METHODS
    ],
)
def test_equals_the_explicit_product(name, method):
    f, params, x1, x2 = finite.case(name)
    ntk = nb.empirical_ntk_fn(f, (), implementation=method)(x1, x2, params)
    assert_close(ntk, expected(name), EXACT)


@pytest.mark.parametrize(
    "name",
    [
        name if name == "embedding" else thorough(name)
        for name, network in finite.NETWORKS.items()
        if network[3]
    ],
)
def test_one_example_against_several(name):
    f, params, x1, x2 = finite.case(name)
    ntk = nb.empirical_ntk_fn(f, (), implementation=STRUCTURED)(x1[:1], x2, params)
    assert_close(ntk, expected(name)[:1], EXACT)


@pytest.mark.parametrize("order", ["_by_products", "_by_positions", "_by_carrying"])
@pytest.mark.parametrize("room", [1, thorough(2**30)])
def test_every_order_of_contraction(order, room, monkeypatch):
    monkeypatch.setattr(Contraction, "_cheapest", lambda self, *_: getattr(self, order))
    f, params, x1, x2 = finite.case("convolutions")
    ntk = with_recipe(nb.empirical_ntk_fn(f, ()), Recipe(STRUCTURED, room), x1, x2, params)
    assert_close(ntk, expected("convolutions"), EXACT)


@pytest.mark.parametrize(
    ("window", "strides", "padding", "layout"),
    [
        ((3, 1), (2, 3), [(1, 1), (-1, 2)], ("NHWC", "HWIO", "NCHW")),
        thorough((2, 5), (2, 2), "SAME", ("HNWC", "OIWH", "CNHW")),
        thorough((4, 2), (1, 3), "VALID", ("NCHW", "IOHW", "NHWC")),
    ],
)
def test_a_backward_pass_through_strides(window, strides, padding, layout):
    def f(p, x):
        h = jnp.einsum(f"NHWC->{layout[0]}", jnp.tanh(x @ p[0]))
        filters = jnp.einsum(f"HWIO->{layout[1]}", p[1])
        h = jax.lax.conv_general_dilated(h, filters, strides, padding, dimension_numbers=layout)
        return jnp.einsum(f"{layout[2]}->NC", jnp.sin(h))

    *params, x = finite.draw((2, 3), (*window, 3, 2), (2, 6, 7, 2))
    found = nb.empirical_ntk_fn(f, (), implementation=STRUCTURED)(x, None, params)
    assert_close(found, finite.explicit_ntk(f, params, x, None), EXACT)


def test_look_ups_for_one_example_at_a_time():
    f, params, x1, x2 = finite.case("embedding")
    ntk = with_recipe(nb.empirical_ntk_fn(f, ()), Recipe(STRUCTURED, 1), x1, x2, params)
    assert_close(ntk, expected("embedding"), EXACT)


def cube(p, x):
    return jnp.tanh(jnp.einsum("nti,ijk->ntjk", x, p[0]) + p[1][None, None])


@functools.cache
def cube_case():
    params, (x1, x2) = finite.draw((2, 2, 3), (2, 3)), finite.draw((4, 5, 2), (4, 5, 2), seed=1)
    return params, x1, x2, finite.jacobian(cube, params, x1), finite.jacobian(cube, params, x2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("traced", "diagonal"),
    [
        ((3,), (-2,)),
        ((1,), (0, 3)),
        thorough((0, 2), ()),
        thorough((), (1, 2, 3)),
        thorough((1, 2, 3), ()),
        thorough((), (0,)),
    ],
)
def test_traced_and_diagonal_axes(method, traced, diagonal):
    params, x1, x2, j1, j2 = cube_case()
    kernels = nb.empirical_kernel_fn(cube, traced, diagonal, None, method)(x1, x2, None, params)
    assert_close(kernels.ntk, finite.contracted(j1, j2, 4, traced, diagonal), EXACT)
    y1, y2 = (np.tanh(np.einsum("nti,ijk->ntjk", x, params[0]) + params[1]) for x in (x1, x2))
    nngp = finite.contracted(y1[..., None], y2[..., None], 4, traced, diagonal)
    assert_close(kernels.nngp, nngp, EXACT)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("traced", "diagonal", "outputs"),
    [((3,), (2,), 2), thorough((1,), (2,), 12), thorough((2,), (1,), 7)],
)
def test_outputs_and_parameters_in_parts(method, traced, diagonal, outputs):
    params, x1, _, j1, _ = cube_case()
    recipe = Recipe(method, 2**30, outputs, ((0,), (1,)))
    ntk = with_recipe(nb.empirical_ntk_fn(cube, traced, diagonal), recipe, x1, None, params)
    assert_close(ntk, finite.contracted(j1, j1, 4, traced, diagonal), EXACT)


def test_trees_of_inputs_and_outputs_with_examples_on_other_axes():
    def f(p, x):
        h = jnp.tanh(p["w"] @ x["columns"] + x["rows"].T)
        return {"hidden": h, "sums": [(h * p["scale"]).sum(0)]}

    w, *data = finite.draw((2, 3), (3, 4), (4, 2), (3, 5), (5, 2))
    params = {"w": w, "scale": 1.5, "unused": np.ones(2)}
    x1, x2 = ({"columns": data[i], "rows": data[i + 1]} for i in (0, 2))
    axes = {"columns": 1, "rows": 0}, {"hidden": -1, "sums": 0}, {}
    wanted = finite.explicit_ntk(f, params, x1, x2)
    for vmap_axes, method in ((axes, JACOBIAN), (axes, STRUCTURED), (None, STRUCTURED)):
        found = nb.empirical_ntk_fn(f, (), (), vmap_axes, method)(x1, x2, params)
        jax.tree.map(lambda a, b: assert_close(a, b, EXACT), found, wanted)


def test_sets_of_different_lengths_of_sequence():
    def f(p, x):
        return jnp.tanh(x @ p[0])

    w, x1, x2 = finite.draw((3, 2), (2, 4, 3), (3, 1, 3))
    found = nb.empirical_ntk_fn(f, implementation=STRUCTURED)(x1, x2, [w])
    assert_close(found, finite.explicit_ntk(f, [w], x1, x2, (-1,)), EXACT)


def test_a_network_that_uses_the_size_of_its_batch():
    def f(p, x):
        return finite.mlp(p, x) / len(x)

    _, params, x1, x2 = finite.case("mlp")
    found = nb.empirical_ntk_fn(f, (), implementation=JACOBIAN)(x1, x2, params)
    assert_close(found, expected("mlp") / 12, EXACT)


def test_vector_product():
    f, params, x1, x2 = finite.case("wrapped")
    (v,) = finite.draw((3, 2))
    product = nb.empirical_ntk_vp_fn(f, x1, x2, params)
    assert_close(product(v), np.einsum("abpq,bq->ap", expected("wrapped"), v), EXACT)
    with pytest.raises(ValueError, match=r"shapes of f\(params, x2\)"):
        product(v[:2])


def test_gradient_of_the_structured_kernel():
    f, params, x1, x2 = finite.case("mlp")

    def by_jacobians(params, x1):
        first, second = (jax.jacrev(f)(params, x) for x in (x1, x2))
        return sum(
            jnp.vdot(a.sum((0, 1)), b.sum((0, 1))) for a, b in zip(first, second, strict=True)
        )

    def structured(params, x1):
        return nb.empirical_ntk_fn(f, (), implementation=STRUCTURED)(x1, x2, params).sum()

    found, wanted = (jax.jit(jax.grad(g, (0, 1)))(params, x1) for g in (structured, by_jacobians))
    jax.tree.map(lambda a, b: assert_close(a, b, EXACT), found, wanted)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


def turned(w, shape):
    return jax.lax.broadcast_in_dim(w, shape, (len(shape) - 1, len(shape) - 2))


# name: (f, the method that it could mislead)
TRAPS = {
    "complex weights": (lambda p, x: (jnp.fft.fft(x) @ (p[0] + 1j * p[1])).real, STRUCTURED),
    "complex inputs": (lambda p, x: abs(jnp.fft.fft(x) @ p[0]), STRUCTURED),
    "a clipped gradient": (lambda p, x: clipped(x @ p[0]) @ p[1], AUTO),
    "a squeeze that moves an axis": (
        lambda p, x: jax.nn.softmax(jnp.squeeze(x[:, :, None] * p[0][None]), 1),
        JACOBIAN,
    ),
    "a branch for one example": (lambda p, x: x @ p[0] * (2 if len(x) == 1 else 1), JACOBIAN),
    "the size as an index": (lambda p, x: x @ p[0] * jnp.arange(len(x))[-1], JACOBIAN),
    "a branch on weights": (
        lambda p, x: jax.lax.cond(p[1][0, 0] > 0, jnp.dot, lambda a, b: jnp.sin(a @ b), x, p[0]),
        STRUCTURED,
    ),
}


# The oldest JAX warns of its own cast in the gradient of a complex array times a real one.
@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("name", TRAPS)
def test_networks_that_a_shortcut_would_get_wrong(name):
    (f, method), (*params, x) = TRAPS[name], finite.draw((3, 3), (3, 3), (3, 3))
    found = nb.empirical_ntk_fn(f, (), implementation=method)(x, None, params)
    assert_close(found, finite.explicit_ntk(f, params, x, None), EXACT)


def test_a_broadcast_that_also_transposes():
    def f(w, x):
        return x @ w + x @ turned(w, (3, 3)) + (x[:, :, None] * turned(w, (len(x), 3, 3)))[:, 0]

    w, x = finite.draw((3, 3), (2, 3))
    try:
        expected = finite.explicit_ntk(f, w, x, None)
    except TypeError:
        pytest.skip("This JAX cannot transpose in a broadcast.")
    assert_close(nb.empirical_ntk_fn(f, (), implementation=STRUCTURED)(x, None, w), expected, EXACT)
