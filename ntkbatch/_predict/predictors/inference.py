"""`gp_inference`: posteriors from kernels that are given."""

import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import get as getting
from ntkbatch._core.types import Scalar
from ntkbatch._predict import ridge
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.kernels.kernel_result import field
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.outputs import Outputs, kernel_matrix
from ntkbatch._predict.predictors import moments
from ntkbatch._predict.predictors.moments import Gaussian
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.training import Clock, Training
from ntkbatch.typing import Axes

MODES = ("nngp", "ntk", "ntkgp")

Predictions: TypeAlias = Array | Gaussian | tuple[Array | Gaussian, ...]


def gp_inference(
    k_train_train: object,
    y_train: object,
    diag_reg: Scalar = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """The posterior of a Gaussian process, or the outputs of networks trained to convergence.

    Args:
        k_train_train: An array, or anything with `nngp` and `ntk`, such as a `Kernel`.
        y_train: The labels.
        diag_reg: The ridge that is added to the kernel's diagonal.
        diag_reg_absolute_scale: If false, `diag_reg` is in units of the diagonal's mean.
        trace_axes: The axes of the labels that the kernels lack.

    Returns:
        `predict_fn(get=None, k_test_train=None, k_test_test=None)`. `get` is "nngp" (the Bayesian
        posterior), "ntk" (gradient descent), "ntkgp" (the posterior with the NTK as prior; He et
        al. 2020), a tuple of them, or None for the first two. It gives the mean, or with
        `k_test_test` a `Gaussian`. Without `k_test_train` it gives the labels.

    Example:
        >>> predict_fn = nb.predict.gp_inference(np.eye(2), np.array([[2.0], [4.0]]))
        >>> print(predict_fn("nngp", np.array([[0.5, 0.5]])))
        [[3.]]
    """
    training = Training(y_train, trace_axes, Ridge.checked(diag_reg, diag_reg_absolute_scale))
    return Inference(training, k_train_train)


class Inference:
    __name__ = "predict_fn"

    def __init__(self, training: Training, kernels: object) -> None:
        self._training = training
        names = [name for name in MODES[:2] if getattr(kernels, name, None) is not None]
        # Before any layer with weights, the NTK is a 0-d zero.
        given = {name: k for name in names if np.ndim(k := getattr(kernels, name))}
        self._kernels = {
            name: training.square(kernel, "k_train_train")
            for name, kernel in (given or {"": kernels}).items()
        }

    def __getstate__(self) -> dict[str, object]:
        """The arguments of `gp_inference`."""
        kernels = {name: self._training.unflattened(k) for name, k in self._kernels.items()}
        given = kernels[""] if "" in kernels else types.SimpleNamespace(**kernels)
        return self._training.arguments() | {"k_train_train": given}

    def __call__(
        self, get: getting.Get = None, k_test_train: object = None, k_test_test: object = None
    ) -> Predictions:
        get = getting.canonical(MODES[:2] if get is None else get, MODES)
        predictions = [
            self._predict(mode, k_test_train, k_test_test) for mode in getting.names_in(get)
        ]
        return gathered(get, predictions)

    def _train(self, name: str) -> tuple[str, Precise]:
        name = "" if "" in self._kernels else name
        if name not in self._kernels:
            raise AttributeError(
                f"`k_train_train` has no `{name}`. Compute it with get=('nngp', 'ntk')."
            )
        return name, self._kernels[name]

    def _predict(self, mode: str, k_test_train: object, k_test_test: object) -> Array | Gaussian:
        training, end = self._training, Clock.of(None)
        if k_test_train is None:
            return at_the_labels(training, k_test_test is not None)
        name = "nngp" if mode == "nngp" else "ntk"
        cross, outputs = training.cross(field(k_test_train, name, "k_test_train"), "k_test_train")
        nngp = self._nngp(k_test_train) if mode == "ntk" and k_test_test is not None else None
        name, train = self._train(name)
        prior = None
        if k_test_test is not None:
            given = field(k_test_test, "ntk" if mode == "ntkgp" else "nngp", "k_test_test")
            prior = test_matrix(given, outputs, "k_test_test")
        data = train, cross, prior, nngp
        return training.answer(Task(_predicted, (outputs,)), name, train, end, *data)

    def _nngp(self, k_test_train: object) -> tuple[Precise, Precise]:
        if "nngp" not in self._kernels or (cross := getattr(k_test_train, "nngp", None)) is None:
            raise ValueError(
                'The covariance for get="ntk" needs both kernels in `k_train_train` and in '
                "`k_test_train`. Compute them with get=('nngp', 'ntk'), or use get=\"ntkgp\", "
                "which needs the NTK alone."
            )
        return self._kernels["nngp"], self._training.cross(cross, "k_test_train")[0]


def _predicted(
    outputs: Outputs,
    factor: Factor,
    times: Array,
    y: Precise,
    train: Precise,
    cross: Precise,
    prior: Precise | None,
    nngp: tuple[Precise, Precise] | None,
) -> Array | Gaussian:
    mean = outputs.array(moments.test_mean(factor, times, y, cross)[0])
    if prior is None:
        return mean
    covariance = moments.test_covariance(factor, times, train, cross, prior, nngp)[0]
    return Gaussian(mean, outputs.covariance(covariance))


def gathered(get: getting.Get, predictions: Sequence[Array | Gaussian]) -> Predictions:
    """One prediction for a name, or a namedtuple for a tuple of them."""
    return (
        predictions[0]
        if isinstance(get, str)
        else getting.named_tuple("Gaussians", get)(*predictions)
    )


def at_the_labels(training: Training, with_covariance: bool) -> Array | Gaussian:
    """Without a ridge, training ends exactly there."""
    if not with_covariance:
        return training.labels
    side = training.outputs.side
    return Gaussian(training.labels, training.outputs.covariance(jnp.zeros((side, side))))


def test_matrix(given: object, outputs: Outputs, argument: str) -> Precise:
    kernel = precision.as_floats(given, argument)
    if kernel.shape != outputs.kernel_shape:
        raise ValueError(
            f"`{argument}` has shape {kernel.shape}, but the test set needs "
            f"{outputs.kernel_shape}. Compute it as `kernel_fn(x_test, None)`."
        )
    reports.require_finite(kernel, f"`{argument}`", ridge.FINITE_KERNEL)
    return kernel_matrix(kernel)
