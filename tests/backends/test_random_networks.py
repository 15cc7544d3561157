"""Random networks give the same kernels on every backend."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import emulator
from support.agreement import TOLERANCE, assert_close, serving
from support.compiling import optimized, unoptimized

from ntkbatch import stax
from ntkbatch._core import compat

PADDINGS = st.sampled_from(["SAME", "VALID", "CIRCULAR"])
CONV_PADDINGS = PADDINGS | st.just("CAUSAL")


def after(spatial, shape, strides, padding, dilation=None):
    axes = zip(spatial, shape, dilation or [1] * len(shape), strict=True)
    lengths = [n - (k - 1) * apart if padding == "VALID" else n for n, k, apart in axes]
    return tuple(-(-n // stride) for n, stride in zip(lengths, strides, strict=True))


@st.composite
def networks(draw):
    """A network, the shape of one example, and whether it is masked.

    Hypothesis draws the structure, and NumPy the values.
    """
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    example = draw(st.sampled_from([(), (7,), (4, 6), (5, 3), (6, 5)]))
    parameterization = draw(st.sampled_from(["standard", "ntk"]))
    zero_weights = draw(st.sampled_from([0, 0, 0.25]))
    biases = draw(st.sampled_from([[None, 0.0, 1.0], [None, 0.0], [0.0]]))

    frozen, dilates = draw(st.sampled_from([0, 0, 0.4])), draw(st.booleans())

    def scales():
        b_std = draw(st.sampled_from(biases))
        return {
            "W_std": random.uniform(0.7, 1.7) * (random.random() > zero_weights),
            "b_std": b_std and random.uniform(0.05, 0.7),
            "parameterization": parameterization,
            "trainable": random.random() > frozen,
        }

    def window(spatial, paddings=PADDINGS, most_stride=2):
        padding = draw(paddings)
        shape = tuple(draw(st.integers(1, min(n, 4))) for n in spatial)
        return shape, tuple(draw(st.integers(1, most_stride)) for _ in spatial), padding

    def conv_window(spatial, paddings=CONV_PADDINGS, most_stride=2):
        """The same, and then a dilation. Unless it is VALID, it may be wider than the image."""
        shape, strides, padding = window(spatial, paddings, most_stride)
        axes = zip(spatial, shape, strict=True)
        most = [(n - 1) // (k - 1) if padding == "VALID" and k > 1 else 4 for n, k in axes]
        dilation = tuple(draw(st.integers(1, n)) for n in most) if dilates else None
        return shape, strides, padding, dilation

    def conv(shape, strides, padding, dilation):
        return stax.Conv(3, shape, strides, padding, dilation=dilation, **scales())

    regularized = draw(st.booleans())

    def activation(spatial):
        """Perhaps with a LayerNorm before it, or a Dropout after it."""
        axis = draw(st.sampled_from([-1, tuple(range(1, len(spatial) + 2))]))
        norm = stax.LayerNorm(axis, draw(st.sampled_from([1e-3, 0.1, 0.0])))
        layers = [norm, function(), stax.Dropout(random.choice([0.6, 0.999, 1.0]))]
        first, end = (draw(st.integers(0, 1)) if regularized else 0 for _ in range(2))
        return stax.serial(*layers[1 - first : 2 + end])

    def function():
        a, b, c = random.uniform(0.2, 1.3, 3)
        rectifiers = [stax.Relu(), stax.ABRelu(-a, b), stax.LeakyRelu(a / 2)]
        return draw(
            st.sampled_from([*rectifiers, stax.Erf(a, b, c - 0.5), stax.Erf(), stax.Gelu()])
        )

    def affine(spatial, *options):
        if not spatial or draw(st.integers(0, 5)) == 5:
            return stax.Dense(3, **scales()), spatial
        chosen = conv_window(spatial, *options)
        return conv(*chosen), after(spatial, *chosen)

    def keeping(spatial):
        return affine(spatial, st.sampled_from(["SAME", "CIRCULAR", "CAUSAL"]), 1)[0]

    def block(spatial, nested=False):
        """A block that keeps the shape, and takes and gives Gaussian values."""
        kind = draw(st.sampled_from(["plain", "plain", "residual", "pool"]))
        if kind == "pool" and spatial:
            pool = stax.AvgPool(*window(spatial, st.just("SAME"), 1), draw(st.booleans()))
            return stax.serial(pool, activation(spatial), keeping(spatial))
        if kind == "residual" and not nested:
            branch = stax.serial(block(spatial, True), activation(spatial), keeping(spatial))
            return residual(branch, stax.Identity())
        return stax.serial(activation(spatial), keeping(spatial))

    first, spatial = affine(example)
    layers = [first]
    for kind in draw(st.lists(st.sampled_from("rrcps"), min_size=1, max_size=3)):
        if kind == "r" or not spatial:
            repeated = block(spatial)
            for _ in range(draw(st.integers(1, 3))):
                # No factor is above 1, as no rate of Dropout may be.
                layers.append(jax.tree.map(lambda v: v * random.uniform(0.85, 1), repeated))
            continue
        chosen = window(spatial) if kind == "p" else conv_window(spatial)
        if kind == "p":
            layers.append(stax.AvgPool(*chosen, normalize_edges=draw(st.booleans())))
        else:
            branch = stax.serial(activation(spatial), conv(*chosen))
            shortcut = conv(*chosen)
            layers.append(branch if kind == "c" else residual(branch, shortcut))
        spatial = after(spatial, *chosen)
    layers.append(activation(spatial))
    if example:
        layers.append(draw(st.sampled_from([stax.Flatten, stax.GlobalAvgPool]))())
    layers.append(stax.Dense(3, **scales()))
    if draw(st.booleans()):
        layers += [activation(()), stax.Dense(1, **scales())]
    channels = draw(st.sampled_from([2, 1, 3, 6]))
    return stax.serial(*layers), (*example, channels), draw(st.booleans())


def residual(*branches):
    return stax.serial(stax.FanOut(2), stax.parallel(*branches), stax.FanInSum())


def degenerate(example, seed, masked):
    """Ordinary, blank and partly blank examples, and a duplicate, an opposite and a multiple.

    If `masked`, NaN hides the zeros of two of them, and the first channel of another.
    """
    random = np.random.default_rng(seed)
    x, other, sparse = random.normal(size=(3, *example)).astype("float32")
    sparse *= random.random((*example[:-1], 1) if example[1:] else example) < 0.3
    corner = other.copy()
    corner[1:] = 0
    x = np.round(256 * x) / 256  # So that its multiple is exact.
    blank = 0 * x
    if masked:
        blank, sparse = (np.where(a == 0, np.nan, a) for a in (blank, sparse))
        other[..., 0] = np.nan
    return random.permutation([x, other, 0 * x, blank, sparse, corner, x, -x, 1.5 * x])


CASES = given(
    networks(), st.sampled_from(["float32", "float64"]), st.booleans(), st.integers(0, 2**16)
)


@emulator.a_gpu()
def check(drawn, dtype, symmetric, seed, compiling):
    network, example, masked = drawn
    x = degenerate(example, seed, masked)
    options = {"get": ("nngp", "ntk"), "mask_constant": np.nan if masked else None}
    rows, columns = np.s_[:, :] if symmetric else np.s_[:7, 2:]
    x1, x2 = x[rows], None if symmetric else x[columns]

    # Under Dropout the kernel of two sets has no diagonal, so a copy of x2 joins the one set.
    everything = x if symmetric else np.concatenate([x, x2])
    columns = columns if symmetric else np.s_[len(x) :]
    with compat.enable_x64(True), unoptimized():
        whole = network.kernel_fn(everything, backend="reference", **options)
        whole = jax.tree.map(np.asarray, whole)

    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        on_cpu = serving(network.kernel_fn, x1, x2, **options)
    devices = dict.fromkeys(on_cpu, cpu) | dict.fromkeys(
        serving(network.kernel_fn, x1, x2, **options)
    )
    del devices["reference"]
    assert "xla" in devices
    for backend, device in devices.items():
        with compat.enable_x64(dtype == "float64"), jax.default_device(device), compiling():
            kernels = network.kernel_fn(x1, x2, backend=backend, **options)
        for actual, exact in zip(kernels, whole, strict=True):
            assert actual.dtype == dtype
            lengths = np.sqrt(exact.diagonal())
            scale = np.outer(lengths[rows], lengths[columns])
            assert_close(actual, exact[rows, columns], TOLERANCE[dtype], scale)


@settings(max_examples=8)
@CASES
def test_backends_agree(drawn, dtype, symmetric, seed):
    check(drawn, dtype, symmetric, seed, unoptimized)


@settings(max_examples=4)
@CASES
def test_backends_agree_when_optimized(drawn, dtype, symmetric, seed):
    check(drawn, dtype, symmetric, seed, optimized)


@pytest.mark.thorough
@settings(max_examples=12)
@CASES
def test_backends_agree_on_more_networks(drawn, dtype, symmetric, seed):
    check(drawn, dtype, symmetric, seed, optimized)
