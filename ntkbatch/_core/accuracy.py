"""How a result that cannot be trusted is announced, to the user or to the sweep around it."""

import contextvars
import inspect
import pathlib
import warnings

_PACKAGE = str(pathlib.Path(__file__).parents[1])

can_retry = contextvars.ContextVar("can_retry", default=False)
"""Whether a sweep answers an `AccuracyWarning` by computing its point again in float64."""


class AccuracyWarning(RuntimeWarning):
    """A prediction needed jitter, is limited by rounding, or did not converge.

    Under `jit`, `vmap` and `grad` it also stands in for the errors that depend on values. It
    has no attributes of its own.

    Example:
        >>> import warnings
        >>> twins = np.ones((2, 2), "float32")  # The kernel of two equal examples.
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     score = nb.predict.log_marginal_likelihood(twins, [1.0, 1.0], diag_reg=0)
        >>> caught[0].category.__name__
        'AccuracyWarning'
    """


class NonFiniteError(ValueError):
    """Data, a kernel or a prediction hold NaN or infinity."""


def warn(message: str) -> None:
    """An `AccuracyWarning`, at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AccuracyWarning, stacklevel=level)
