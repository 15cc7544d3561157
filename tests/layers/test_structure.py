"""What neural-tangents cannot check: skips, fused forms, and maps of a kernel's outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close, serving
from support.catalogue import conv, dense, merged
from support.compiling import for_long_runs, unoptimized
from support.networks import residual

from ntkbatch import stax as s

X = np.random.RandomState(0).normal(size=(3, 3, 2, 2)).astype(np.float32)


WIDE = s.Dense(256, 1.2, 0.3)
SKIPS = {
    "after an activation": (s.Relu(), s.repeat(residual(s, WIDE, s.Relu(), WIDE), 2)),
    "with dropout": (
        s.repeat(residual(s, s.LayerNorm(), WIDE, s.Relu(), WIDE, s.Dropout(0.6)), 2),
    ),
}


@pytest.mark.parametrize("name", SKIPS)
@for_long_runs()
def test_identity_skips_against_a_wide_finite_network(name):
    init_fn, apply_fn, kernel_fn = s.serial(WIDE, *SKIPS[name], s.Dense(1))
    x = X[:, 0, 0]

    def empirical(key):
        first, second = jax.random.split(key)
        params = init_fn(first, x.shape)[1]
        jacobian = jax.jacrev(lambda p: apply_fn(p, x, rng=second)[:, 0])(params)
        return sum(j.reshape(3, -1) @ j.reshape(3, -1).T for j in jax.tree.leaves(jacobian))

    keys = jax.random.split(jax.random.PRNGKey(0), 64)
    mean = jax.jit(lambda keys: jax.lax.map(empirical, keys).mean(0))(keys)
    assert "xla" in serving(kernel_fn, x)
    assert_close(mean, kernel_fn(x, None, "ntk"), 0.03)


FUSED = {
    "skip from the input": s.serial(residual(s, dense(s), s.Relu(), dense(s, 2)), s.Flatten()),
    "repeat": s.serial(
        dense(s),
        s.repeat(residual(s, s.Relu(), dense(s, parameterization="standard")), 3),
        s.Flatten(),
    ),
    "scalings": s.serial(
        merged(s, s.FanInConcat(), s.Identity(), conv(s, shape=(2, 1))),
        *(s.SumPool((2, 1)), s.DotGeneral(rhs=0.5), s.Dropout(0.5, "test"), s.GlobalSumPool()),
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_equals_reference(name, x64):
    kernel_fn = FUSED[name].kernel_fn
    backends = serving(kernel_fn, X)
    assert "xla" in backends
    with unoptimized():
        found = [kernel_fn(X, X[:2] + 1, ("nngp", "ntk"), backend=b) for b in backends]
    for other in found[1:]:
        assert_close(other, found[0], 1e-9)


@pytest.mark.parametrize(
    "layer",
    [
        s.Index(s.Slice[[2, 2, 0], None, :, ::-1]),
        s.Index(s.Slice[:, [1, 1], 0]),
        s.ImageResize((-1, 5, 3, -1), jax.image.ResizeMethod.CUBIC),
        s.SumPool((2, 2), (2, 1), "CIRCULAR"),
        s.Aggregate(1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_linear_layer_gives_the_kernel_of_its_outputs(layer):
    x = X.copy()
    x[0, 1] = x[2, :, 0] = 9
    graphs = np.arange(27.0).reshape(3, 3, 3)

    def both(x):
        y = s.unmask_fn(layer.apply_fn)((), x, mask_constant=9, pattern=graphs)
        found = layer.kernel_fn(x, None, "nngp", mask_constant=9, pattern=(graphs, graphs))
        return found, s.Identity().kernel_fn(y, None, "nngp")

    with unoptimized():
        assert_close(*jax.jit(both)(x), 1e-5)


def test_a_kernels_methods_act_on_the_outputs():
    of = s.Identity().kernel_fn
    matrix, numbers = np.float32([[1, 2, 3], [0, -1, 1]]), (((1,), (1,)), ((), ()))
    hidden = X[..., :1] > 0

    def pairs(x):
        k = of(x)
        return [
            ((-k * 3 / 2).nngp, of(1.5 * x).nngp),
            ((k - 2).cov1, k.cov1 + 4),
            (k.reverse()[1:, 0].nngp, of(x[1:, 0]).nngp),
            (k.mask(hidden, None).nngp, of(jnp.where(hidden, 0, x)).nngp),
            (
                k.dot_general(matrix, None, True, numbers).nngp,
                of(jnp.einsum("ah,nhwc->nawc", matrix, x, precision="highest")).nngp,
            ),
        ]

    with unoptimized():
        for found, expected in jax.jit(pairs)(X):
            assert_close(found, expected, 1e-5)


def test_a_kernel_of_one_set_can_be_treated_differently_on_each_side():
    of, pool = s.Identity().kernel_fn, s.GlobalAvgPool().kernel_fn
    a, b = np.float32([[1, 2, 3], [0, -1, 1]])
    hidden = X[..., :1] > 0, X[..., :1] > 1

    def pairs(x):
        product = of(x).dot_general(a, b, False, (((1,), (0,)), ((), ())))
        means = [jnp.where(m, 0, x).sum((1, 2)) / jnp.sum(~m, (1, 2)) for m in hidden]
        return [
            (product.cov2, of(jnp.einsum("h,nhwc->nwc", b, x, precision="highest")).cov1),
            (pool(of(x).mask(*hidden), None, "nngp"), of(*means).nngp),
        ]

    with unoptimized():
        for found, expected in jax.jit(pairs)(X):
            assert_close(found, expected, 1e-5)


def test_padding_changes_nothing():
    x = X[:, :, 0]
    padded = np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=np.nan)
    norm = s.LayerNorm((1, 2), eps=0.1)
    net = s.serial(conv(s, "ConvLocal", (1,)), norm, s.GlobalAvgPool())

    def both(x, **options):
        outputs = s.unmask_fn(norm.apply_fn)((), x, **options)
        return net.kernel_fn(x, None, "ntk", **options), outputs[:, :3]

    with unoptimized():
        found, expected = jax.jit(lambda a, b: (both(a, mask_constant=np.nan), both(b)))(padded, x)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), found, expected)


@pytest.mark.parametrize("unknown", [-1, None])
def test_a_batch_size_may_be_unknown(unknown):
    net = s.serial(
        merged(s, s.FanInConcat(0), s.Identity(), s.Index(s.Slice[:, ::-1])), s.Flatten()
    )
    assert net.init_fn(jax.random.PRNGKey(0), (unknown, 3, 2))[0] == (unknown, 6)


def test_a_pool_that_wraps_onto_itself():
    net = s.serial(s.ConvLocal(1, (1,)), s.SumPool((3,), None, "CIRCULAR"), s.Flatten())
    with unoptimized():  # Each window has one position twice, and the other once.
        assert_close(net.kernel_fn(np.ones((1, 2, 1)), None, "nngp"), [[2**2 + 1]], 1e-6)


def test_each_pass_of_a_repeat_has_its_own_dropout():
    x, key = np.ones((1, 2000), np.float32), jax.random.PRNGKey(0)
    with unoptimized():
        kept = s.repeat(s.Dropout(0.5), 3).apply_fn((), x, rng=key)
    assert np.mean(np.asarray(kept) > 0) == pytest.approx(1 / 8, abs=0.03)


def test_an_edge_to_no_node_gives_nan():
    layer, x = s.Aggregate(implementation="SPARSE"), np.ones((2, 2, 1), np.float32)
    outputs = jax.jit(lambda edges: layer.apply_fn((), x, pattern=edges))(
        np.array([[[0, 1]], [[0, 2]]])
    )
    assert np.isnan(outputs).any((1, 2)).tolist() == [False, True]
