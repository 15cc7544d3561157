"""What users can store, made through the public interface alone.

`tests/released/make.py` stores these with a release, and the tests beside it open them again. A
pickle names the functions and classes here, so they keep their names.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ntkbatch as nb
from ntkbatch import predict, stax

X = (np.arange(24, dtype="float32").reshape(8, 3) ** 2 % 13 - 5.5) / 4
Z = (np.arange(9, dtype="float32").reshape(3, 3) ** 2 % 7 - 2.5) / 2
Y = (np.arange(16, dtype="float32").reshape(8, 2) % 5 - 2) / 2
IMAGES = (np.arange(64, dtype="float32").reshape(4, 4, 4, 1) ** 2 % 11 - 4.5) / 3
PARAMS = {"w": X[:3].copy(), "v": Y[:3].copy()}


def mlp(W_std=1.5):
    return stax.serial(stax.Dense(4, W_std, 0.1), stax.Relu(), stax.Dense(2, W_std))


def resnet():
    conv = stax.Conv(2, (3, 3), padding="SAME", W_std=1.25, b_std=0.5)
    block = [stax.FanOut(2), stax.parallel(stax.serial(stax.Erf(), conv), stax.Identity())]
    return stax.serial(conv, *block, stax.FanInSum(), stax.GlobalAvgPool(), stax.Dense(1))


def rbf(x1, x2=None):
    x2 = x1 if x2 is None else x2
    return jnp.exp(-((x1[:, None] - x2[None]) ** 2).mean(-1))


def finite(params, x):
    return jnp.tanh(x @ params["w"]) @ params["v"]


def loss(outputs, labels):
    return ((outputs - labels) ** 2).mean() / 2


def same(x):
    return x


def covariance(cov, q1, q2):
    return cov


def doubling_init(rng, shape):
    return shape, ()


def doubling_apply(params, x, **_):
    return 2 * x


def doubling_kernel(k, **_):
    return 2 * k


def every_layer():
    window = (2, 2), (1, 2), "SAME"
    return [
        *(stax.Dense(2, 1.5, 0.5, 0, -1, "standard", (2, 1)), stax.Conv(2, *window, 1.5, 0.5)),
        *(stax.ConvLocal(2, *window), stax.ConvTranspose(2, *window)),
        *(stax.AvgPool(*window, True), stax.SumPool(*window), stax.Flatten(0, 1)),
        *(stax.GlobalAvgPool(), stax.GlobalSumPool(), stax.Identity(), stax.FanOut(2)),
        *(stax.FanInSum(), stax.FanInProd(), stax.FanInConcat(1)),
        *(stax.serial(stax.Relu()), stax.parallel(stax.Abs()), stax.repeat(stax.Dense(1), 3)),
        *(stax.LayerNorm((1, -1), 0.5), stax.Dropout(0.5), stax.Aggregate()),
        *(stax.Aggregate(1, to_dense=same), stax.DotGeneral(rhs=np.array([1.0, 2.0]))),
        *(stax.Index(stax.Slice[:, [0, 1], 1:]), stax.ImageResize((-1, 2, 2, -1), "linear")),
        stax.GlobalSelfAttention(2, 2, 2, 1, pos_emb_type="SUM", pos_emb_decay_fn=same),
        *(stax.Relu(), stax.LeakyRelu(0.5), stax.Abs(), stax.ABRelu(-0.5, 2.0)),
        *(stax.Erf(0.5, 2.0, 1.5), stax.Sigmoid_like(), stax.Gelu(True), stax.Tanh()),
        *(stax.Sin(0.5), stax.Cos(0.5), stax.Rbf(0.5), stax.Exp(0.5), stax.Gaussian(0.5)),
        *(stax.Gabor(), stax.Sign(), stax.ExpNormalized(0.5), stax.Hermite(1)),
        *(stax.Monomial(2), stax.RectifiedMonomial(2), stax.Polynomial([0.5, 1.5])),
        *(stax.Elementwise(same, covariance), stax.ElementwiseNumerical(same, 3)),
    ]


def kernels(x1=X, x2=None):
    return mlp().kernel_fn(x1, x2, ("nngp", "ntk"))


def used(predictor, use):
    """A predictor that has been called holds more than a new one."""
    use(predictor)
    return predictor


class Case(NamedTuple):
    make: Callable
    use: Callable = same
    """From the object to a tree of what it computes."""


def _ntk(kernel_fn):
    return kernel_fn(X, Z, "ntk")


def _triple(functions):
    init_fn, apply_fn, kernel_fn = functions
    params = jax.tree.map(np.ones_like, init_fn(jax.random.key(0), X.shape)[1])
    return apply_fn(params, X), _ntk(kernel_fn)


def _ensemble(predict_fn):
    return predict_fn(2.0, Z, "ntk", True), predict_fn(None, Z, "nngp")


def _descent(predict_fn):
    return predict_fn(2.0, 0.0, 0.0, kernels(Z, X).ntk)


def _posterior(posterior):
    return posterior.mean(Z), posterior.variance(Z)


def _refusal():
    try:
        nb.batch(mlp().kernel_fn, memory_limit=8)(X, None, "ntk")
    except nb.MemoryBudgetError as error:
        return error


def _fit(**options):
    options = {"diag_reg": 0.1, "tolerance": 1e-5} | options
    return predict.fit(mlp().kernel_fn, X, Y, **options)


POSTERIORS = {
    "cholesky": Case(lambda: _fit(noise=np.linspace(0, 0.5, 8)), _posterior),
    "cg": Case(lambda: _fit(solver="cg"), _posterior),
    "float64": Case(lambda: _fit(get="nngp", compute_dtype="float64"), _posterior),
}
PICKLES = {
    "every_layer": Case(every_layer, lambda layers: list(map(repr, layers))),
    "network": Case(resnet, lambda net: net.kernel_fn(IMAGES, None, "ntk")),
    "functions": Case(lambda: tuple(mlp()), _triple),
    "own_layers": Case(
        lambda: stax.serial(
            stax.Dense(2),
            stax.Elementwise(same, covariance),
            (doubling_init, doubling_apply, doubling_kernel),
        ),
        _triple,
    ),
    "kernel": Case(lambda: mlp().kernel_fn(X, Z), lambda k: mlp().kernel_fn(k, None, "ntk")),
    "named_kernels": Case(kernels, lambda k: k._asdict()),
    "masked_array": Case(
        lambda: stax.Identity().apply_fn((), X, mask_constant=X[0, 0]), lambda x: x.astuple()
    ),
    "batched": Case(lambda: nb.batch(mlp().kernel_fn, 2, 1, memory_limit="8MiB"), _ntk),
    "batched_partial": Case(
        lambda: nb.batch(functools.partial(mlp().kernel_fn, get="nngp"), 4), lambda f: f(X, Z)
    ),
    "batched_own": Case(lambda: nb.batch(rbf, 4, progress=False), lambda f: f(X, Z)),
    "plan": Case(
        lambda: nb.batch(mlp().kernel_fn, 4, 1).plan(X, None, "ntk"), lambda plan: plan.tile
    ),
    "refusal": Case(_refusal, lambda error: error.allowed_bytes),
    "empirical": Case(
        lambda: nb.batch(nb.empirical_kernel_fn(finite, vmap_axes=0, implementation=1), 4),
        lambda f: f(X, Z, "ntk", PARAMS),
    ),
    "empirical_each": Case(
        lambda: (nb.empirical_nngp_fn(finite), nb.empirical_ntk_fn(finite)),
        lambda functions: [f(Z, None, PARAMS) for f in functions],
    ),
    "gp_inference": Case(
        lambda: predict.gp_inference(kernels(), Y, 0.1), lambda f: f("ntk", kernels(Z, X))
    ),
    "gradient_descent_mse": Case(
        lambda: used(predict.gradient_descent_mse(kernels().ntk, Y, 0.5, 0.1), _descent), _descent
    ),
    "gradient_descent": Case(
        lambda: predict.gradient_descent(loss, kernels().ntk, Y, 0.5, 0.9), _descent
    ),
    "ensemble": Case(
        lambda: used(
            predict.gradient_descent_mse_ensemble(mlp().kernel_fn, X, Y.astype(float), 0.5, 0.1),
            _ensemble,
        ),
        _ensemble,
    ),
    "gaussians": Case(
        lambda: predict.gradient_descent_mse_ensemble(mlp().kernel_fn, X, Y)(2.0, Z, None, True)
    ),
    "ode_state": Case(lambda: predict.ODEState(Y, Y[:3]), lambda state: state.astuple()),
    "posterior_own": Case(lambda: predict.fit(rbf, X, Y, None, diag_reg=0.1), _posterior),
    **{f"posterior_{name}": case for name, case in POSTERIORS.items()},
}


def _stored(kernel_fn, *args):
    return lambda path: nb.batch(kernel_fn(), 4, 1, out=path)(X, *args)


STORES = {
    "finished": _stored(lambda: mlp().kernel_fn, Z, ("nngp", "ntk")),
    "unfinished": _stored(lambda: mlp().kernel_fn, None, "ntk"),
    "unfinished_own": _stored(lambda: rbf, None),
    "unfinished_empirical": _stored(lambda: nb.empirical_ntk_fn(finite), None, PARAMS),
    "unfinished_sweep": lambda path: nb.sweep(
        mlp, {"W_std": [1.0, 2.0]}, X, batch_size=4, device_count=1, out=path
    ),
}


def export(path):
    nb.export(nb.batch(mlp().kernel_fn, 4), path, X, Z, get=("nngp", "ntk"))
