"""Dilated and causal windows, and layers that are not trained."""

import jax
import numpy as np
import pytest
from support import emulator
from support.agreement import assert_close, serving
from support.compiling import unoptimized

import ntkbatch as nb
from ntkbatch import stax
from ntkbatch._core import compat

GET = ("nngp", "ntk")
X = np.random.default_rng(0).normal(size=(3, 6, 5, 2)).astype(np.float32)
thorough = pytest.mark.thorough

# Filter, strides, padding and dilation. Some are wider than the image, and one can miss it.
WINDOWS = [
    pytest.param((3, 2), (2, 1), "CAUSAL", (2, 3)),
    pytest.param((3, 3), (1, 1), "CIRCULAR", (2, 7)),
    pytest.param((3, 3), (1, 1), "CAUSAL", None, marks=thorough),
    pytest.param((3, 3), (1, 1), "SAME", (2, 2), marks=thorough),
    pytest.param((2, 2), (1, 2), "SAME", (8, 3), marks=thorough),
    pytest.param((2, 1), (1, 1), "VALID", (2, 3), marks=thorough),
]
every_window = pytest.mark.parametrize(("shape", "strides", "padding", "dilation"), WINDOWS)


@pytest.mark.parametrize("kind", [stax.Conv, pytest.param(stax.ConvLocal, marks=thorough)])
@every_window
@unoptimized()
def test_the_rule_is_that_of_the_finite_layer(kind, shape, strides, padding, dilation):
    """One linear layer has its infinite NTK at any width. The weights' axes are swapped."""
    layouts = ("NHWC", "WHIO", "NHWC")
    window = shape[::-1], strides[::-1], padding
    layer = kind(1, *window, 1.3, 0.4, layouts, dilation=dilation and dilation[::-1])
    out, params = layer.init_fn(jax.random.key(0), X.shape)
    slopes = jax.jit(jax.jacrev(layer.apply_fn))(params, X)
    flat = np.concatenate([np.reshape(j, (*out[:3], -1)) for j in slopes], -1)
    found = layer.kernel_fn(X, None, "ntk", diagonal_spatial=False)
    assert_close(found, np.einsum("ahwz,bivz->abhiwv", flat, flat), 1e-5)


@pytest.mark.parametrize("top", [stax.GlobalAvgPool, pytest.param(stax.Flatten, marks=thorough)])
@every_window
@emulator.a_gpu()
@unoptimized()
def test_every_backend_agrees_under_a_mask(top, shape, strides, padding, dilation):
    first = stax.Conv(1, shape, strides, padding, 1.3, 0.2, dilation=dilation)
    second = stax.Conv(1, shape, None, padding, 1.1, 0.1, dilation=dilation, trainable=False)
    net = stax.serial(first, stax.Relu(), second, stax.Relu(), top(), stax.Dense(1))
    x = X.copy()
    x[0, :2] = x[1, 4:, 1:] = np.nan
    options = {"get": GET, "mask_constant": np.nan}
    with compat.enable_x64(True):
        expected = net.kernel_fn(x, backend="reference", **options)
        backends = {*serving(net.kernel_fn, x, None, **options)} - {"reference"}
        assert "xla" in backends and not (dilation and "cuda" in backends)
        for backend in backends:
            found = net.kernel_fn(x, backend=backend, **options)
            assert_close(np.stack(found), np.stack(expected), 1e-9)


@every_window
@unoptimized()
def test_gradients_agree_with_differences(shape, strides, padding, dilation):
    def total(step):
        conv = stax.Conv(1, shape, strides, padding, 1.2 + step, 0.3, dilation=dilation)
        last = stax.Conv(1, shape, None, padding, 1 - step, dilation=dilation, trainable=False)
        net = stax.serial(conv, stax.Erf(), last, stax.Erf(), stax.GlobalAvgPool())
        return net.kernel_fn(X + step * X[::-1, ::-1].astype(float), None, "ntk").sum()

    with compat.enable_x64(True):
        ahead, behind = (jax.value_and_grad(total)(step) for step in (1e-5, -1e-5))
        assert_close((ahead[1] + behind[1]) / 2, (ahead[0] - behind[0]) / 2e-5, 1e-7)


@unoptimized()
def test_a_causal_output_reads_no_later_position_and_keeps_its_mask():
    layer = stax.Conv(2, (3,), padding="CAUSAL", dilation=(2,))
    x = X[:, :, 0].copy()
    _, params = layer.init_fn(jax.random.key(0), x.shape)
    whole = layer.apply_fn(params, x)
    x[:, 4:] = np.nan
    cut = layer.apply_fn(params, x, mask_constant=np.nan)
    assert_close(cut.masked_value[:, :4], whole[:, :4], 1e-6)
    assert (np.asarray(cut.mask) == np.isnan(x[..., :1])).all()


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
@unoptimized()
def test_frozen_layers_add_nothing_to_the_ntk(parameterization):
    """Under one trained layer, frozen ones are a fixed map of features, at any width."""
    options = {"W_std": 1.2, "b_std": 0.3, "parameterization": parameterization}
    body = stax.serial(
        stax.Conv(4, (2, 2), trainable=False, **options),
        stax.Relu(),
        stax.Flatten(),
        stax.Dense(8, trainable=False, **options),
    )
    net = stax.serial(body, stax.Dense(1))
    for backend in serving(net.kernel_fn, X, None, get=GET):
        nngp, ntk = net.kernel_fn(X, None, GET, backend=backend)
        assert_close(ntk, nngp, 1e-6)
    _, params = net.init_fn(jax.random.key(0), X.shape)
    features = np.asarray(jax.jit(body.apply_fn)(params[0], X))
    found = nb.empirical_ntk_fn(net.apply_fn)(X, None, params)
    assert_close(found, features @ features.T / 8, 1e-5)


def test_errors():
    for make, message in [
        (lambda: stax.AvgPool((2,), padding="CAUSAL"), "Only Conv and ConvLocal"),
        (lambda: stax.ConvTranspose(1, (2,), padding="CAUSAL"), "neither"),
        (lambda: stax.ConvTranspose(1, (2,), dilation=(2,)), "neither"),
        (lambda: stax.Conv(1, (2, 2), dilation=(2,)), "an entry for each"),
        (lambda: stax.Conv(1, (2,), dilation=(0,)), "at least 1"),
        (lambda: stax.Conv(1, (3, 3), dilation=(3, 1)).kernel_fn(X), r"dilated to \(7, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(TypeError, match="True or False"):
        stax.Dense(1, trainable="no")
