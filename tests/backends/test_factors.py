"""LayerNorm, Dropout and masks give the reference rules' kernels on every backend."""

import jax
import numpy as np
import pytest
from support import emulator
from support.agreement import TOLERANCE, assert_close, serving
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

GET = ("nngp", "ntk")
HIDDEN = -9.0
thorough = pytest.mark.thorough


def dense(**options):
    return stax.Dense(3, 1.3, 0.2, **options)


def conv(shape=(3, 3), strides=None, padding="SAME", b_std=0.2):
    return stax.Conv(3, shape, strides, padding, 1.3, b_std)


def residual(*branches):
    return stax.serial(stax.FanOut(2), stax.parallel(*branches), stax.FanInSum())


RELU, NORM, DROP = stax.Relu(), stax.LayerNorm(), stax.Dropout(0.7)
WHOLE_NORM, POOL = stax.LayerNorm((1, 2, 3), eps=0.01), stax.AvgPool((2, 2), (2, 2), "SAME")
FLAT, MEAN = stax.Flatten(), stax.GlobalAvgPool()
NETWORKS = {
    "dense": [FLAT, DROP, dense(), NORM, RELU, DROP, dense(), NORM, stax.Erf(), dense()],
    "flat": [conv(), NORM, RELU, DROP, conv(padding="VALID"), WHOLE_NORM, RELU, FLAT, dense()],
    "pooled": [conv(), WHOLE_NORM, RELU, DROP, POOL, conv(), NORM, RELU, MEAN, dense(), RELU],
    "branches that hide different positions": [
        conv(),
        residual(stax.serial(stax.Erf(c=0.3), conv(strides=(2, 2)), DROP), conv((1, 1), (2, 2))),
        NORM,
        conv(),
        RELU,
        FLAT,
        dense(),
    ],
    "no biases": [conv((1, 1), b_std=None), NORM, RELU, conv(b_std=None), NORM, RELU, MEAN],
    "after a pool": [conv(), RELU, MEAN, dense(), NORM, RELU, DROP, dense(), RELU, dense()],
    "a rate of one": [conv(), RELU, stax.Dropout(1.0), POOL, conv(), RELU, MEAN, dense(), RELU],
    "repeated": [stax.repeat(stax.serial(conv(padding="CIRCULAR"), NORM, RELU, DROP), 3), MEAN],
    "dropped inputs": [DROP, dense(), DROP, FLAT, dense(), RELU],
    "summed": [conv(), RELU, stax.SumPool((2, 2)), stax.GlobalSumPool(), dense()],
    "standard": [dense(parameterization="standard"), stax.LayerNorm(eps=0), RELU, FLAT, dense()],
    "branches that pool": [
        residual(
            stax.serial(conv((1, 1), (2, 2)), RELU, FLAT, dense()),
            stax.serial(conv(), RELU, DROP, MEAN, dense()),
        ),
        RELU,
    ],
}
EVERYDAY = ("dense", "flat", "pooled")
NAMES = [pytest.param(name, marks=() if name in EVERYDAY else thorough) for name in NETWORKS]


def examples(masked):
    """With a duplicate, a near copy, a blank one, and with masks of every kind."""
    random = np.random.default_rng(0)
    x = random.normal(size=(9, 4, 6, 2)).astype("float32")
    x[0, 2:] = x[2] = 0
    x[1], x[3] = x[0], x[4] + 1e-4 * x[3]
    if masked:
        x[3:5, :, 4:] = x[5] = x[6, 0, :, 0] = x[7, ::2] = HIDDEN
        x[8] = np.where(x[0] == 0, HIDDEN, x[0])
    return x


def exact(network, *args, **options):
    with compat.enable_x64(True), unoptimized():
        k = network.kernel_fn(*args, backend="reference", **options)
        return jax.tree.map(np.asarray, k)


def fused_backends(network, *args, **options):
    """Each with the device that it runs on."""
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        devices = dict.fromkeys(serving(network.kernel_fn, *args, **options), cpu)
    devices |= dict.fromkeys(serving(network.kernel_fn, *args, **options))
    del devices["reference"]
    assert {"xla", "native"} <= {*devices} or network.layers[0] is NETWORKS["branches that pool"][0]
    return devices.items()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("masked", [True, pytest.param(False, marks=thorough)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=thorough)])
@emulator.a_gpu()
def test_kernels_are_those_of_the_reference_rules(name, masked, dtype):
    """One compiled call serves a copy of the set, which has the diagonal, and another set."""
    network, x = stax.serial(*NETWORKS[name]), examples(masked)
    options = {"mask_constant": HIDDEN if masked else None}
    for x2 in (x.copy(), x[[1, 0, *range(2, 9)]][::-1], x[[*range(8), 0]]):
        expected = exact(network, x, x2, GET, **options)
        for backend, device in fused_backends(network, x, x2, GET, **options):
            with compat.enable_x64(dtype == "float64"), jax.default_device(device), unoptimized():
                found = network.kernel_fn(x, x2, GET, backend=backend, **options)
            assert_close(found, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["dense", pytest.param("pooled", marks=thorough)])
@pytest.mark.parametrize("second", [None, *(pytest.param(s, marks=thorough) for s in "xy")])
@pytest.mark.parametrize("diagonal_batch", [True, pytest.param(False, marks=thorough)])
@emulator.a_gpu()
def test_every_field_is_that_of_the_reference_rules(name, second, diagonal_batch):
    network, x = stax.serial(*NETWORKS[name]), examples(True)
    x2 = {None: None, "x": x, "y": x[3:]}[second]
    options = {"mask_constant": HIDDEN, "diagonal_batch": diagonal_batch}
    expected = exact(network, x, x2, **options)
    for backend, device in fused_backends(network, x, x2, **options):
        with jax.default_device(device), unoptimized():
            found = network.kernel_fn(x, x2, backend=backend, **options)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["dense", pytest.param("pooled", marks=thorough)])
def test_tiles_keep_dropouts_diagonal(name):
    network, x = stax.serial(*NETWORKS[name]), examples(True)
    x[4:8] = x[:4]  # Two tiles that are equal, off the diagonal.
    tiled = nb.batch(network.kernel_fn, batch_size=4)
    expected = exact(network, x, None, GET, mask_constant=HIDDEN)
    with unoptimized():
        assert_close(tiled(x, x.copy(), GET, mask_constant=HIDDEN), expected)


@thorough
def test_layers_that_are_not_fused_go_on_from_the_masks_and_the_diagonal():
    last = stax.LayerNorm((0, 1))
    network, x = stax.serial(*NETWORKS["flat"], DROP, dense(), last, RELU), examples(True)
    for x2 in (None, x.copy(), x[::-1]):
        assert network.kernel_fn._traits(x, x2, mask_constant=HIDDEN).backend != "reference"
        found = network.kernel_fn(x, x2, GET, mask_constant=HIDDEN)
        assert_close(found, exact(network, x, x2, GET, mask_constant=HIDDEN))


@thorough
def test_networks_that_start_alike_have_their_own_hidden_examples():
    start, x = [conv(), NORM, RELU, DROP], examples(True)
    longer = [*start, conv((1, 1), (2, 2)), RELU]
    networks = [stax.serial(*layers, FLAT, dense()) for layers in (start, longer)]
    found = nb.sweep(lambda i: networks[i], {"i": [0, 1]}, x, mask_constant=HIDDEN, device_count=1)
    for kernel, network in zip(found, networks, strict=True):
        assert_close(kernel, exact(network, x, None, "ntk", mask_constant=HIDDEN))


@pytest.mark.parametrize(
    ("size", "W_std", "eps"),
    [
        (1e25, 1e10, 1e-12),
        pytest.param(1e-25, 1e-10, 0.0, marks=thorough),
        pytest.param(1e-25, 1e-10, 1e-12, marks=thorough),
        pytest.param(1e-20, 1.0, 1e-40, marks=thorough),
    ],
)
@emulator.a_gpu()
def test_the_variance_before_a_layer_norm_may_be_out_of_range(size, W_std, eps):
    after = max(eps**0.5 / size / W_std, 1.0)
    first, last = stax.Conv(3, (3, 3), None, "SAME", W_std), stax.Conv(3, (2, 2), W_std=after)
    network = stax.serial(first, stax.LayerNorm(eps=eps), RELU, DROP, last, RELU, FLAT, dense())
    x = examples(True)
    x = np.where(x == HIDDEN, np.nan, x * np.float32(size))
    options = {"mask_constant": np.nan}
    expected = exact(network, x, None, GET, **options)
    for backend, device in fused_backends(network, x, None, GET, **options):
        with jax.default_device(device), unoptimized():
            found = network.kernel_fn(
                x, None, GET, backend=backend, compute_dtype="float32", **options
            )
        assert_close(found, expected)


@pytest.mark.parametrize(
    "name", ["dense", *(pytest.param(n, marks=thorough) for n in EVERYDAY[1:])]
)
def test_gradients_are_those_of_the_reference_rules(name):
    x = examples(True)[4:].astype("float64")
    weights = np.random.default_rng(1).normal(size=(5, 5))

    def loss(network, x, backend):
        k = network.kernel_fn(x, None, "ntk", mask_constant=HIDDEN, backend=backend)
        return (k * weights).sum()

    with compat.enable_x64(True), unoptimized():
        found, expected = (
            jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)(stax.serial(*NETWORKS[name]), x, b)
            for b in ("auto", "reference")
        )
    assert_close(found, expected, 1e-8, scale=1.0)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([POOL, conv(), FLAT, dense()], r"AvgPool at serial\[0\] may get positions"),
        ([conv(), stax.LayerNorm((1, 3)), FLAT, dense()], r"LayerNorm at serial\[1\] has a fused"),
        ([conv(), RELU, FLAT], r"mask after Flatten at serial\[2\] differs by channel"),
    ],
)
def test_what_is_left_to_the_reference_rules_is_named(layers, reason):
    with pytest.raises(ValueError, match=reason):
        stax.serial(*layers).kernel_fn(examples(True), mask_constant=HIDDEN, backend="xla")
