"""Causal attention and whole transformer blocks, against wide finite networks."""

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.compiling import unoptimized

from ntkbatch import stax

GET = ("nngp", "ntk")
X = np.random.default_rng(0).normal(size=(3, 4, 3)).astype(np.float32)
PADDED = X.copy()
PADDED[0, 3:] = PADDED[1, :1] = np.nan
UNTIED = {"linear_scaling": False, "attention_mechanism": "IDENTITY"}
EMBEDDED = {"pos_emb_type": "SUM", "val_pos_emb": True, "pos_emb_decay_fn": lambda d: 0.7**d}
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    "options",
    [{}, UNTIED, pytest.param({"attention_mechanism": "ABS"}, marks=thorough)],
    ids=str,
)
@unoptimized()
def test_a_causal_output_is_the_last_of_its_prefix(options):
    causal, plain = (
        stax.serial(stax.Dense(2), stax.GlobalSelfAttention(2, 2, 2, 2, causal=c, **options))
        for c in (True, False)
    )
    masked = {"mask_constant": np.nan}
    whole = causal.kernel_fn(PADDED, None, GET, **masked)
    cut = plain.kernel_fn(PADDED[:, :2], PADDED[:, :3], GET, **masked)
    assert_close([k[..., 1, 2] for k in whole], [k[..., 1, 2] for k in cut], 1e-5)
    params = causal.init_fn(jax.random.key(0), X.shape)[1]
    found, expected = (
        jax.jit(stax.unmask_fn(net.apply_fn))(params, x, **masked)[:, 1]
        for net, x in ((causal, PADDED), (plain, PADDED[:, :2]))
    )
    assert_close(found, expected, 1e-5)


def test_causal_attention_needs_a_sequence():
    with pytest.raises(ValueError, match="one axis of positions"):
        stax.GlobalSelfAttention(1, 1, 1, 1, causal=True).kernel_fn(X[:, None])


def skip(*layers):
    return stax.serial(
        stax.FanOut(2), stax.parallel(stax.Identity(), stax.serial(*layers)), stax.FanInSum()
    )


def transformer(name, width):
    options = {"untied": UNTIED, "embedded": EMBEDDED}.get(name, {})
    sizes = (64, 8, 8, 8) if name == "untied" else (width, 64, 16, 16)
    attention = stax.GlobalSelfAttention(*sizes, causal=True, **options)
    mlp = stax.serial(stax.Dense(width, 1.4, 0.1), stax.Gelu(), stax.Dense(width))
    norm = stax.LayerNorm()
    layers = {
        "pre-norm": [skip(norm, attention), skip(norm, mlp)] * 2 + [norm],
        "post-norm": [skip(attention), norm, skip(mlp), norm] * 2,
        "untied": [attention],
        "embedded": [attention, stax.Relu(), norm],
    }[name]
    return stax.serial(stax.Dense(width), *layers, stax.GlobalAvgPool(), stax.Dense(1))


@thorough
@pytest.mark.parametrize("name", ["pre-norm", "post-norm", "untied", "embedded"])
def test_wide_finite_transformers_agree(name):
    # The untied kernel is cubic in its input's, so a finite width adds about 6 / width of it.
    width, count = (512, 1500) if name == "untied" else (128, 64)
    net = transformer(name, width)

    def sample(key):
        params = net.init_fn(key, X.shape)[1]
        apply = stax.unmask_fn(net.apply_fn)
        slopes = jax.jacrev(lambda p: apply(p, PADDED, mask_constant=np.nan)[:, 0])(params)
        grams = [j.reshape(3, -1) @ j.reshape(3, -1).T for j in jax.tree.leaves(slopes)]
        return grams[-1], sum(grams)  # The last weights' share is the NNGP.

    found = np.mean(jax.lax.map(sample, jax.random.split(jax.random.key(0), count)), 1)
    with unoptimized():
        assert_close(found, np.stack(net.kernel_fn(PADDED, None, GET, mask_constant=np.nan)), 0.07)
