"""Infinitely wide networks as scikit-learn estimators. This module needs the extra "sklearn"."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401  New in 1.6.
except ImportError as error:
    raise ImportError(
        'ntkbatch.sklearn needs scikit-learn 1.6 or later. Install ntkbatch with its "sklearn" '
        'extra, as in `pip install ".[sklearn]"`.'
    ) from error

from ntkbatch._estimators import NeuralKernelClassifier, NeuralKernelRegressor

__all__ = ["NeuralKernelClassifier", "NeuralKernelRegressor"]

# Pickles then name this module, which is public and so stays.
NeuralKernelClassifier.__module__ = NeuralKernelRegressor.__module__ = __name__
