"""The backward pass, against differences of the definitions and JAX's gradient of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import native, programs, readouts
from support.activations import ACTIVATIONS
from support.agreement import assert_close
from support.compiling import unoptimized
from support.kernels import examples, logged_plans, mlp, pooled_cnn, program_bytes
from support.programs import NETWORKS, PROGRAMS, conv, dense

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._backends import dispatch
from ntkbatch._backends.native import library
from ntkbatch._core import compat

GET = ("nngp", "ntk")
thorough = pytest.mark.thorough


@pytest.fixture
def x64():
    with compat.enable_x64(True), unoptimized():
        yield


def on(backend, ntk=True):
    return lambda *args: dispatch.kernels(*args, backend=backend, ntk=ntk, platform="cpu")


def weighted(function):
    """A sum of the function's results, with weights that differ between (i, j) and (j, i)."""

    def loss(*args):
        results = jax.tree.leaves(function(*args))
        weights = (examples(*k.shape, seed=i).astype(k.dtype) for i, k in enumerate(results))
        return sum((k * weight).sum() for k, weight in zip(results, weights, strict=True))

    return loss


def gradient(function, *args):
    return jax.jit(jax.grad(weighted(function), range(len(args))))(*args)


def assert_slopes(gradients, function, args, tolerance=2e-6):
    """Along a random direction for each argument, against central differences."""
    random, loss = np.random.default_rng(0), weighted(function)
    for i, (found, arg) in enumerate(zip(gradients, args, strict=True)):
        way = jax.tree.map(lambda x: 1e-6 * random.normal(size=np.shape(x)) * (x != 0), arg)
        ends = (jax.tree.map(move, arg, way) for move in (np.add, np.subtract))
        ahead, behind = (loss(*args[:i], end, *args[i + 1 :]) for end in ends)
        terms = jax.tree.leaves(jax.tree.map(lambda a, b: np.asarray(a) * b, found, way))
        size = np.sqrt(sum((term**2).sum() for term in terms))
        assert abs(sum(map(np.sum, terms)) - (ahead - behind) / 2) <= tolerance * size


def assert_gradients(found, expected, tolerance):
    """Each argument's, to a share of its largest entry."""
    for pair in zip(found, expected, strict=True):
        a, b = (np.concatenate([[0], *map(np.ravel, jax.tree.leaves(g))]) for g in pair)
        assert_close(a, b, tolerance, scale=np.abs(b).max())


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_the_slopes_of_the_definition(name, x64):
    program, shape = PROGRAMS[name]
    x1, x2 = examples(3, *shape), examples(2, *shape, seed=1)
    for args in (program, x1, x2), (program, x1, None):
        assert_slopes(gradient(on("native"), *args), programs.kernels, args)


@pytest.mark.parametrize("name", ["dense_mixed", "flat", "myrtle"])
def test_in_float32_on_every_instruction_set_and_for_the_nngp_alone(name, instruction_sets):
    program, shape = PROGRAMS[name]
    x = examples(19, *shape)
    for ntk in True, False:
        with compat.enable_x64(True), unoptimized():
            expected = gradient(on("native", ntk), program, x.astype(float), None)
        for _ in instruction_sets():
            with unoptimized():
                assert_gradients(gradient(on("native", ntk), program, x, None), expected, 3e-5)


@pytest.mark.parametrize(
    ("name", "n1", "n2"),
    [("standard", 70, 9), ("standard", 9, 1100), ("standard", 430, None), ("flat", 3, 150),
     pytest.param("myrtle", 140, None, marks=thorough), ("myrtle", 40, 3)],
)  # fmt: skip
def test_sets_of_several_blocks(name, n1, n2, x64, monkeypatch):
    monkeypatch.setattr("ntkbatch._backends.native.call.core_count", lambda: 3)
    program, shape = PROGRAMS[name]
    args = program, examples(n1, *shape), n2 and examples(n2, *shape, seed=1)
    found = gradient(on("native"), *args)
    assert_slopes(found, jax.jit(on("native")), args)
    assert_gradients(gradient(on("native"), *args), found, 0)  # Whichever thread takes a task.


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 80), marks=thorough)])
def test_networks_that_start_alike(seeds, x64):
    cases = [(readouts.programs(*drawn[:2])[0], drawn[2]) for drawn in map(readouts.drawn, seeds)]
    cases = [case for case in cases if native.obstacle(*case, "float64") is None]
    assert len(cases) > len(seeds) / 2
    for program, shape in cases:
        args = program, examples(3, *shape), None
        assert_slopes(gradient(on("native"), *args), jax.jit(on("native")), args)


def network_with(layers, kind, W_std=1.2, b_std=0.3, parameterization="ntk"):
    options = {"W_std": W_std, "b_std": b_std, "parameterization": parameterization}
    first = (
        stax.Dense(2, **options) if kind == "dense" else stax.Conv(2, (2,), (1,), "SAME", **options)
    )
    readout = {"dense": [], "flat": [stax.Flatten()], "pooled": [stax.GlobalAvgPool()]}[kind]
    pool = [stax.AvgPool((2,))] * (kind == "pooled")
    return stax.serial(first, *layers, *pool, first, *layers, *readout, stax.Dense(1, W_std))


SHAPES = {"dense": (5,), "flat": (3, 2), "pooled": (4, 2)}
LISTED = ["Erf", "Gelu", "Sin", "Rbf", "Exp", "Gaussian", "Gabor", "Sign", "RectifiedMonomial_0"]
LISTED += ["RectifiedMonomial_3", "Monomial", "Hermite", "Polynomial", "ExpNormalized", "Tanh"]
LISTED = {name: ACTIVATIONS[name](stax) for name in (*LISTED, "Softplus", "Silu", "Elu")}
LAYERS = {name: [layer] for name, layer in LISTED.items()} | {
    "ElementwiseNumerical": [stax.ElementwiseNumerical(jax.nn.sigmoid, 10)],
    "LayerNorm": [stax.LayerNorm(eps=0.3), stax.Relu()],
    "LayerNorm_of_all": [stax.LayerNorm((1, -1), 0.3), stax.Erf()],
    "Dropout": [stax.Relu(), stax.Dropout(0.8)],
}

EVERYDAY = dict.fromkeys(["Gaussian", "Tanh", "LayerNorm_of_all"], ("pooled",))
EVERYDAY |= {"ElementwiseNumerical": (), "Dropout": ("dense", "pooled")}


def test_every_listed_activation_is_tested():
    names = {layer._compiled.name for layer in (*LISTED.values(), *LAYERS["ElementwiseNumerical"])}
    assert names == set(library.require().activations)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=[] if kind in EVERYDAY.get(name, ["dense"]) else thorough)
        for name in LAYERS
        for kind in SHAPES
    ],
)
def test_every_layer_in_its_inputs_and_all_its_hyperparameters(name, kind, x64):
    layers = LAYERS["LayerNorm" if (name, kind) == ("LayerNorm_of_all", "dense") else name]
    network, x = network_with(layers, kind, 0.8), examples(3, *SHAPES[kind]) / 2

    @jax.jit
    def kernels(network, x):
        return network.kernel_fn(x, None, GET, backend="native")

    assert_slopes(gradient(kernels, network, x), kernels, (network, x), 1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "parameterization"),
    [
        ("Relu", "dense", "standard"),
        ("Relu", "flat", "ntk"),
        *(
            pytest.param(name, kind, parameterization, marks=thorough)
            for name in ("Relu", *LAYERS)
            for kind in SHAPES
            for parameterization in ("ntk", "standard")
            if (name, kind) != ("LayerNorm_of_all", "dense")
        ),
    ],
)
def test_copies_and_blanks_have_the_gradients_of_the_reference(name, kind, parameterization, x64):
    x = examples(3, *SHAPES[kind]) / 2
    x[1, 1:] = 0
    x1, x2 = np.concatenate([x, 0 * x[:1]]), np.concatenate([x[:2], x[:1] / 2, 0 * x[:1]])

    def gradients(backend):
        def kernels(stds, x1, x2):
            network = network_with(LAYERS.get(name, [stax.Relu()]), kind, *stds, parameterization)
            return network.kernel_fn(x1, x2, GET, backend=backend)

        run = jax.jit(jax.grad(weighted(kernels), (0, 1, 2)))
        return [run((0.8, b_std), x1, x2) for b_std in (0.0, 0.3)]

    for found, expected in zip(gradients("native"), gradients("reference"), strict=True):
        assert_gradients(found, expected, 1e-6)


@pytest.mark.parametrize("kind", ["dense", "pooled"])
def test_masks_and_the_variances(kind, x64):
    network, x = network_with(LAYERS["Dropout"], kind), examples(3, *SHAPES[kind])
    hidden = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2)) == 1

    @jax.jit
    def kernels(network, x):
        x = jnp.where(hidden[None], 9.0, x)
        return network.kernel_fn(x, x[:2], ("ntk", "cov1"), mask_constant=9.0, backend="native")

    assert_slopes(gradient(kernels, network, x), kernels, (network, x))


@pytest.mark.parametrize("name", ["dense", "flat", "myrtle", "pooled_tail"])
def test_float32_keeps_the_gradient_of_near_copies(name):
    program, x = NETWORKS[name](conv(b=0.05), dense(b=0.05)), examples(2, 4, 4, 2)
    near = x + 0.01 * examples(*x.shape, seed=1)
    with compat.enable_x64(True), unoptimized():
        expected = gradient(on("native"), program, x.astype(float), near.astype(float))
    with unoptimized():
        assert_gradients(gradient(on("native"), program, x, near), expected, 2e-3)


@pytest.mark.parametrize("example", [(5,), (3, 3, 2)])
def test_gradients_keep_to_the_range(example):
    def scaled(factor):
        def kernel(W_std, x):
            first = stax.Conv(1, (2, 2), W_std=W_std) if example[1:] else stax.Dense(1, W_std)
            tail = [stax.GlobalAvgPool()] if example[1:] else []
            return stax.serial(first, stax.Relu(), *tail, stax.Dense(1)).kernel_fn(x, None, "ntk")

        x = examples(3, *example)
        of_weight, of_inputs = gradient(kernel, np.float32(1 / factor), x * np.float32(factor))
        return of_weight / factor, of_inputs * factor

    for factor in 2.0**-80, 2.0**80:
        assert_gradients(scaled(factor), scaled(1.0), 1e-5)


@thorough
def test_past_its_table_an_activation_takes_the_exact_way(x64):
    network = stax.serial(stax.Dense(1, 40.0), *LAYERS["ElementwiseNumerical"])
    x = examples(3, 4)
    found, expected = (
        gradient(lambda x, backend=backend: network.kernel_fn(x, None, "nngp", backend=backend), x)
        for backend in ("native", "reference")
    )
    assert_gradients(found, expected, 1e-8)


def small_loss(backend):
    def loss(W_std, x):
        return (mlp(W_std, 0.1).kernel_fn(x, x[:2] + 1, "ntk", backend=backend) ** 2).sum()

    return loss


TRANSFORMS = {
    "vmap_of_grad": lambda f, x: jax.vmap(jax.grad(f, (0, 1)), (0, None))(jnp.arange(1.0, 3), x),
    "grad_of_vmap": lambda f, x: jax.grad(
        lambda w, x: jax.vmap(jax.jit(f), (0, None))(w, x) @ jnp.arange(1.0, 3), (0, 1)
    )(jnp.arange(1.0, 3), x),
    "jacrev": lambda f, x: jax.jacrev(lambda x: jnp.stack([f(1.0, x), f(2.0, x)]))(x),
    "jvp": lambda f, x: jax.jvp(f, (1.2, x), (1.0, x[::-1]))[1],
    "jvp_of_grad": lambda f, x: jax.jvp(jax.grad(f, 1), (1.2, x), (1.0, x[::-1]))[1],
    "grad_of_grad_in_a_scan": lambda f, x: jax.grad(
        jax.grad(lambda w: jax.lax.map(lambda x: f(w, x), x[None]).sum())
    )(1.2),
    "transposed_twice": lambda f, x: jax.linear_transpose(
        lambda c: jax.vjp(lambda x: f(1.2, x), x)[1](c)[0], 1.0
    )(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_under_other_transforms(transform, x64):
    x = examples(3, 4)
    found, expected = (
        jax.jit(lambda x, backend=backend: transform(small_loss(backend), x))(x)
        for backend in ("native", "reference")
    )
    assert_gradients([found], [expected], 1e-9)


def test_a_gradient_is_two_native_calls_at_any_depth():
    def text(depth):
        def loss(W_std, x):
            return pooled_cnn(W_std, depth).kernel_fn(x, None, "ntk").sum()

        run = jax.jit(jax.value_and_grad(loss, (0, 1)))
        return run.lower(1.2, examples(2, 4, 4, 1)).compile().as_text()

    for program in text(2), text(30):
        assert program.count(f'custom_call_target="{library.TARGET}"') == 2
        assert " while(" not in program


@pytest.mark.parametrize("name", ["dense", "flat", "myrtle"])
def test_its_scratch_stops_growing(name):
    program, shape = PROGRAMS[name]

    def scratch(n):
        x, seeds = np.zeros((n, *shape), "float32"), np.zeros((n, n), "float32")

        def pulled(x, seeds):
            return jax.vjp(lambda x: on("native")(program, x, None)[1], x)[1](seeds)

        return program_bytes(pulled, x, seeds) - 3 * x.nbytes

    assert scratch(4096) <= scratch(2048) + 4096


def test_under_batch_it_is_native_and_keeps_to_the_limit():
    x1, x2, limit = examples(40, 6, 6, 1), examples(70, 6, 6, 1, seed=1), 2**20

    def loss(wrap):
        return weighted(lambda w, x: wrap(pooled_cnn(w).kernel_fn)(x, x2, "ntk"))

    tiled = jax.grad(loss(lambda f: nb.batch(f, 16, memory_limit=limit)), (0, 1))
    with logged_plans() as plans:
        assert_gradients(tiled(1.2, x1), jax.grad(loss(lambda f: f), (0, 1))(1.2, x1), 3e-5)
    assert {plan.backend for plan in plans} == {"native"}
    assert program_bytes(tiled, 1.2, x1) <= limit
