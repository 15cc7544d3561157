"""What is added to a kernel's diagonal: the user's ridge and noise, and jitter against rounding."""

import math

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ntkbatch._core import accuracy
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Scalar
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.tracing import reports


class _Unset(float):
    """A default that can be told from the same number given on purpose."""


DEFAULT_DIAG_REG = 1e-4
UNSET_DIAG_REG = _Unset(DEFAULT_DIAG_REG)
# With less, the weights of a singular kernel are so large that K* w cancels to nothing in float64.
LEAST_JITTER = 1e-9
DOUBT_WORTH_FLOAT64, _TOLERATED_DOUBT = 2e-3, 1e-2
"""A doubt is the error that rounding in the kernel gives a prediction, over the labels' size."""
REMEDY = (
    "Raise `diag_reg`, remove repeated examples, or work in float64: with `jax_enable_x64`, or by "
    'giving compute_dtype="float64" to `fit` or the ensemble.'
)
FINITE_KERNEL = (
    'Check the inputs. If they are finite, the kernel overflowed: use compute_dtype="float64".'
)
FINITE_FEATURES = "The network overflowed: scale the inputs down, or enable `jax_enable_x64`."


class Ridge(Node):
    """diag_reg I, in units of the kernel's mean diagonal unless `absolute`, plus `noise`."""

    _children = ("diag_reg", "noise")
    diag_reg: Precise
    noise: Precise
    absolute: bool

    def __init__(self, diag_reg: Precise, absolute: bool, noise: Precise) -> None:
        self._set(diag_reg=diag_reg, noise=noise, absolute=absolute)

    @classmethod
    def checked(
        cls, diag_reg: object, absolute: bool, noise: object = None, count: int = 0
    ) -> "Ridge":
        """From a user's arguments, for `count` examples."""
        with reports.now_if_known((diag_reg, noise)):
            scale = precision.as_floats(diag_reg, "diag_reg")
            variances = precision.as_floats(0.0 if noise is None else noise, "noise")
            if variances.shape == (count, 1):
                variances = jax.tree.map(lambda x: host.applied(lambda x: x.ravel(), x), variances)
        if scale.shape:
            raise ValueError(
                f"`diag_reg` must be a scalar, but has shape {scale.shape}. Use `jax.vmap` for "
                "several values, or `noise=` for one for each example."
            )
        if variances.shape not in ((), (count,)):
            raise ValueError(
                f"`noise` must be a variance for each of the {count} examples, or one for all, but "
                f"has shape {variances.shape}. Fit outputs whose noise differs one at a time."
            )
        for name, value in (("diag_reg", scale), ("noise", variances)):
            require_variance(precision.rounded(value), name)
        return cls(scale, bool(absolute), variances)

    def shift(self, diagonal: Array) -> Array:
        """What it adds to each entry of this diagonal."""
        unit = 1 if self.absolute else diagonal.mean()
        added = precision.plain(self.diag_reg) * unit + precision.plain(self.noise)
        return host.namespace(added, diagonal).broadcast_to(added, diagonal.shape)


def require_variance(value: AnyArray, name: str) -> None:
    wanted = "finite and not negative"
    reports.require_range(value, name, lambda x: (x >= 0) & (x < math.inf), wanted)


def doubt(epsilon: float, scale: AnyArray, weights: AnyArray, y: AnyArray) -> Array:
    """For a kernel whose diagonal is the column `scale`, in NumPy or in JAX."""
    size = (y**2).mean()
    spread = (scale.mean() * scale * weights**2).sum(0).mean() / (size + (size == 0))
    return epsilon * spread**0.5


def rounding_floor(side: int, epsilon: float) -> float:
    """The norm of a kernel's rounding errors over its diagonal, taking them as independent."""
    return 2 * math.sqrt(side) * epsilon


def first_jitter(side: int, epsilon: float) -> float:
    return max(10 * rounding_floor(side, epsilon), LEAST_JITTER)


def report_jitter(jitter: Scalar) -> None:
    reports.report(
        jitter > 0,
        "The kernel is singular to within its rounding errors, so a jitter of {:.1e} times its "
        f"diagonal was added. {REMEDY}",
        jitter,
    )


def report_doubt(doubt: Array) -> None:
    reports.report(
        doubt > (DOUBT_WORTH_FLOAT64 if accuracy.can_retry.get() else _TOLERATED_DOUBT),
        "The kernel is so ill-conditioned that its rounding errors may move predictions by "
        f"{{:.0%}} of the labels' size. {REMEDY}",
        doubt,
    )


def report_indefinite(failed: ArrayLike) -> None:
    reports.report(
        failed,
        "The kernel is not positive semi-definite, by more than rounding explains. Check that it "
        "pairs the training set with itself, or raise `diag_reg`.",
        error=np.linalg.LinAlgError,
    )
