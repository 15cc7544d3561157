"""Monte Carlo estimates: the exact mean of known draws, and their limit, the analytic kernel."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.activations import ACTIVATIONS, side_by_side
from support.agreement import assert_close
from support.catalogue import merged
from support.compiling import for_long_runs
from support.kernels import examples, logged_plans
from support.networks import residual

import ntkbatch as nb
from ntkbatch import stax as s

KEY = jax.random.PRNGKey(0)
X1, X2 = examples(5, 3), examples(4, 3, seed=1)


def init_fn(key, shape):
    return None, jax.random.normal(key, (shape[-1], 2))


def apply_fn(w, x):
    return jnp.tanh(x @ w)


def by_hand(x1, x2, count):
    """The mean NNGP and NTK of that network, from the keys that neural-tangents uses."""
    key, kernels = KEY, []
    for _ in range(count):
        key, own = jax.random.split(key)
        w = np.asarray(init_fn(jax.random.split(own)[0], x1.shape)[1])
        y1, y2 = np.tanh(x1 @ w), np.tanh(x2 @ w)
        kernels.append([y1 @ y2.T / 2, x1 @ x2.T * ((1 - y1**2) @ (1 - y2**2).T) / 2])
    return tuple(np.mean(kernels, 0))


def sampler(n_samples, init=init_fn, apply=apply_fn, key=KEY, **options):
    return nb.monte_carlo_kernel_fn(init, apply, key, n_samples, **{"device_count": 1} | options)


def test_the_mean_of_known_networks(dtype):
    x1, x2 = examples(5, 3), examples(4, 3, seed=1)
    found = sampler(np.int64(3), key=jax.random.key(0))(x1, x2)
    assert (type(found).__name__, found._fields) == ("MonteCarloKernel", ("nngp", "ntk"))
    assert found.ntk.dtype == dtype
    assert_close(tuple(found), by_hand(x1, x2, 3))


def test_running_means_come_lazily_in_rising_order_from_one_trace():
    traces = []

    def counted(function):
        return lambda a, b: traces.append(1) or function(a, b)

    kernel_fn = sampler(iter([6, 1, 3, 3]), counted(init_fn), counted(apply_fn))
    means = kernel_fn(X1, None, "NTK")
    assert inspect.isgenerator(means) and not traces
    found = [next(means)]
    traces.clear()
    found += means
    assert_close(found, [by_hand(X1, X1, n)[1] for n in (1, 3, 6)])
    assert_close(list(kernel_fn(X1, None, "ntk")), found)
    assert not traces


def test_tiles_and_devices_do_not_change_the_networks():
    with jax.default_device(jax.devices("cpu")[0]), logged_plans() as plans:
        kernel_fn = sampler(2, batch_size=2, device_count=2, store_on_device=False)
        found = kernel_fn(X1, X2, ["ntk", "nngp"])
    assert_close(tuple(found), by_hand(X1, X2, 2)[::-1])
    assert {(plan.tile, plan.device_count) for plan in plans} == {((2, 2), 2)}


def test_trees_and_axes():
    def init(key, shapes):
        return init_fn(key, shapes["a"])

    def apply(w, x):
        return [apply_fn(w, x["a"]), x["b"] @ w]

    kernel_fn = sampler(2, init, apply, trace_axes=(), diagonal_axes=-1, implementation=1)
    bent, straight = kernel_fn({"a": X1, "b": X1}, {"a": X2, "b": X2}, "ntk")
    assert_close(np.mean(np.asarray(bent), -1), by_hand(X1, X2, 2)[1])
    assert_close(straight, np.stack([X1 @ X2.T] * 2, -1))


def test_under_transforms_the_samples_are_one_loop():
    def means(scale, counts=(1, 3)):
        return list(sampler(counts, apply=lambda w, x: scale * apply_fn(w, x))(X1, X2, "nngp"))

    def total(scale):
        return means(scale)[1].sum(), means(scale)

    scales = np.float32([1, 2])
    slopes, found = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(scales)
    expected = [by_hand(X1, X2, n)[0] for n in (1, 3)]
    assert_close(found, [np.multiply.outer(scales**2, k) for k in expected])
    assert_close(slopes, 2 * scales * expected[1].sum())
    few, many = (str(jax.make_jaxpr(lambda w, n=n: means(w, [n]))(1.0)) for n in (2, 1000))
    assert few.count("\n") == many.count("\n")


def test_a_sum_of_narrow_floats_keeps_growing():
    one = jnp.ones((1, 1), jnp.bfloat16)
    found = sampler(400, lambda key, shape: (None, one), lambda w, x: x @ w)(one, None, "nngp")
    assert found == 1


DROPPED = s.serial(s.Dense(512), s.Relu(), s.Dropout(0.5))
ONES = np.ones((4, 3), np.float32)


@pytest.mark.parametrize("options", [{}, {"vmap_axes": 0, "device_count": -1}], ids=str)
def test_dropout_tells_identical_rows_apart(options):
    kernel_fn = sampler(100, *DROPPED[:2], **options)
    assert_close(kernel_fn(ONES, ONES.copy(), "nngp"), (1 + np.eye(4)) / 2, 0.05)
    other = ONES * np.float32([[1], [1], [1], [2]])
    assert_close(kernel_fn(ONES, other, "nngp"), ONES @ other.T / 6, 0.05)


def test_dropout_is_never_tiled():
    with pytest.raises(ValueError, match=r"cannot be computed in tiles.*Dropout"):
        sampler(2, *DROPPED[:2], batch_size=2)(ONES, None, "nngp")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sampler(0), ValueError, "at least 1"),
        (lambda: sampler([2, -1]), ValueError, "at least 1"),
        (lambda: sampler([]), ValueError, "empty"),
        (lambda: sampler(1e3), TypeError, "integer"),
        (lambda: sampler(1, key=0), TypeError, "one key"),
        (lambda: sampler(1, key=jax.random.split(KEY)), TypeError, "one key"),
        (lambda: sampler(1, DROPPED), TypeError, "`init_fn` must be a function"),
        (lambda: sampler(1, lambda key, shape: (X1, X2))(X1), TypeError, "output_shape, params"),
        (lambda: sampler([1])(X1, X2, "cov1"), KeyError, "nngp, ntk"),
        (lambda: sampler([1])(X1, X2, rng=KEY), TypeError, "Leave out `rng=`"),
        (lambda: sampler(1)(None), TypeError, "x1"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def dense(n, **options):
    return s.Dense(n, 1.2, 0.3, **options)


def conv(n, kind=s.Conv, strides=None, padding="SAME", **options):
    return kind(n, (2,), strides, padding, 1.3, 0.2, **options)


def attention(n, **options):
    sizes = n, n // 2, 8, n // 8
    return s.GlobalSelfAttention(*sizes, W_key_std=0.8, W_out_std=1.3, b_std=0.2, **options)


def standard(n, wide_input):
    """Its NTK depends on the declared width, and `s` widens the finite network alone."""
    return {"parameterization": "standard", "s": (n // 2 if wide_input else 1, n // 2)}


VECTORS, SEQUENCES = examples(3, 4), examples(3, 4, 2)
PADDED = np.where(np.arange(4)[:, None] < np.reshape([4, 2, 3], (3, 1, 1)), SEQUENCES, np.nan)
GRAPHS = examples(3, 4, 4, seed=1) / 2
EDGES = np.random.default_rng(0).integers(-1, 4, (3, 6, 2))
MIXING = s.DotGeneral(rhs=examples(4, 3, seed=2) / 2, dimension_numbers=(((1,), (0,)), ((), ())))

# Name: from a width to the layers before the readout; the inputs; and keywords.
FAMILIES = {
    "affine": (
        lambda n: [
            s.Dense(2, 1.2, 0.3, **standard(n, False)),
            s.Relu(),
            s.Dense(2, 1.2, 0.3, **standard(n, True)),
            s.Erf(),
        ],
        VECTORS,
    ),
    "convolutions": (
        lambda n: [
            conv(n, s.Conv, (2,), "CIRCULAR"),
            s.Relu(),
            conv(n, s.ConvTranspose, (2,)),
            s.Flatten(),
        ],
        SEQUENCES,
    ),
    "pooling": (
        lambda n: [
            conv(n, s.ConvLocal),
            s.AvgPool((3,), (1,), "SAME", True),
            s.Relu(),
            s.SumPool((2,)),
            s.GlobalAvgPool(),
        ],
        SEQUENCES,
    ),
    "activations": (lambda n: [dense(n), s.Gelu(), dense(n), s.Sin(1.2, 0.7, 0.4)], VECTORS),
    "merging": (
        lambda n: [
            merged(s, s.FanInProd(), dense(n), s.serial(dense(n), s.Erf())),
            merged(s, s.FanInConcat(), residual(s, dense(n)), s.Dense(n // 2, 0.5)),
        ],
        VECTORS,
    ),
    "LayerNorm": (
        lambda n: [dense(n), s.LayerNorm((1, 2)), s.Relu(), s.GlobalAvgPool()],
        PADDED,
        {"mask_constant": np.nan},
    ),
    "Dropout": (lambda n: [dense(n), s.Dropout(0.6), dense(n), s.Relu()], VECTORS[[0, 0, 1]]),
    "attention": (lambda n: [dense(n), attention(n), s.Flatten()], SEQUENCES),
    "graphs": (
        lambda n: [dense(n), s.Aggregate(), s.Relu(), s.GlobalSumPool()],
        SEQUENCES,
        {"pattern": (GRAPHS, GRAPHS)},
    ),
    "linear maps": (
        lambda n: [
            dense(n),
            s.ImageResize((-1, 7, -1), "linear"),
            s.Index(s.Slice[:, ::-2]),
            s.Relu(),
            s.DotGeneral(rhs=np.arange(4.0), dimension_numbers=(((1,), (0,)), ((), ()))),
        ],
        SEQUENCES,
    ),
}
FURTHER = {
    "repeat": (lambda n: [dense(n), s.repeat(residual(s, s.Relu(), dense(n)), 2)], VECTORS),
    "joined positions": (
        lambda n: [
            merged(s, s.FanInConcat(1), dense(n), conv(n, padding="VALID")),
            s.Erf(),
            s.GlobalAvgPool(),
        ],
        SEQUENCES,
    ),
    "standard convolutions": (
        lambda n: [
            conv(2, **standard(n, False)),
            s.Relu(),
            conv(2, s.ConvTranspose, **standard(n, True)),
            s.GlobalAvgPool(),
        ],
        SEQUENCES,
    ),
    "masked windows": (
        lambda n: [conv(n), s.Relu(), s.AvgPool((2,)), conv(n, s.ConvTranspose), s.GlobalAvgPool()],
        PADDED,
        {"mask_constant": np.nan},
    ),
    "masked attention": (
        lambda n: [dense(n), attention(n, pos_emb_type="CONCAT", val_pos_emb=True), s.Flatten()],
        PADDED,
        {"mask_constant": np.nan},
    ),
    "edges": (
        lambda n: [dense(n), s.Aggregate(implementation="SPARSE"), s.Erf(), s.Flatten()],
        SEQUENCES,
        {"pattern": (EDGES, EDGES)},
    ),
    "Dropout over positions": (
        lambda n: [conv(n), s.Relu(), s.Dropout(0.5), conv(n), s.GlobalAvgPool()],
        SEQUENCES,
    ),
}
# Without those that share a formula with another, or that have no finite form.
TWINS = {"Cos", "Gelu_approximate", "Gaussian_growing", "Sigmoid_like", "RectifiedMonomial_1"}
TWINS |= {"Elementwise_slopes", "ElementwiseNumerical_df", "Relu", "Erf", "Sin", "Gelu"}
UNITS = 2 * VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)  # Hermite needs variance 1.


def errors(width, counts, layers, x, keywords=None):
    """For each count, the errors of the NNGP and the NTK, as shares of their largest entries."""
    net, keywords = s.serial(*layers(width), s.Dense(width)), keywords or {}

    def outputs(*args, **kwargs):
        """The NNGP needs the mean over many outputs. For the NTK one is enough, and cheaper."""
        y = s.unmask_fn(net.apply_fn)(*args, **kwargs)
        return jax.lax.stop_gradient(y), y[:, :1]

    limits = np.array(net.kernel_fn(x, None, ("nngp", "ntk"), **keywords))
    with for_long_runs():
        means = sampler(counts, net.init_fn, outputs)(x, None, **keywords)
        found = np.array([(every.nngp, first.ntk) for every, first in means])
    return np.abs(found - limits).max((2, 3)) / np.abs(limits).max((1, 2))


@pytest.mark.parametrize(
    "name", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.thorough) for name in FURTHER)]
)
def test_many_wide_networks_give_the_analytic_kernel(name):
    one, many = errors(128, [1, 512], *(FAMILIES | FURTHER)[name])
    assert many.max() < min(0.03, one.max() / 3)


@pytest.mark.thorough
@pytest.mark.parametrize("get", ["nngp", "ntk"])
def test_every_activation_gives_its_analytic_kernel(get):
    """Some have heavy tails and need a million units, which are cheap without a wide readout."""
    names = [name for name in ACTIVATIONS if name not in {*TWINS, "ExpNormalized"}]
    readout = [s.Dense(1)] if get == "ntk" else []
    layers = [s.serial(ACTIVATIONS[name](s), *readout) for name in names]
    net = side_by_side(s, s.Dense(4096, 0.8, 0.6), layers)
    with for_long_runs():
        found = sampler(256, *net[:2], implementation=3)(UNITS, None, get)
    for name, mean, limit in zip(names, found, net.kernel_fn(UNITS, None, get), strict=True):
        assert np.abs(np.subtract(mean, limit)).max() < 0.03 * np.abs(limit).max(), name


def test_a_narrow_network_stays_apart_however_many_are_drawn():
    def layers(n):
        return [s.Dense(n), s.LayerNorm()]

    (narrow,), (wide,) = (errors(n, [512], layers, VECTORS) for n in (4, 64))
    assert wide.max() < narrow.max() / 4


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"linear_scaling": False, "attention_mechanism": "IDENTITY"},
        {"pos_emb_type": "SUM", "attention_mechanism": "RELU"},
    ],
    ids=str,
)
def test_the_error_of_unbounded_attention_falls_with_the_width(options):
    """Its bias is large, but of the order of 1 / width."""

    def layers(n):
        return [dense(n), attention(n, **options), s.GlobalAvgPool()]

    (narrow,), (wide,) = (errors(n, [65536 // n], layers, SEQUENCES) for n in (16, 128))
    assert (wide < narrow / 4).all()
