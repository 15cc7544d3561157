"""Predictions of infinitely wide networks, from their kernels."""

from ntkbatch._core.accuracy import AccuracyWarning
from ntkbatch._predict.fitting import fit
from ntkbatch._predict.posteriors.posterior import Posterior, load
from ntkbatch._predict.predictors.descent import gradient_descent_mse, max_learning_rate
from ntkbatch._predict.predictors.ensemble import gradient_descent_mse_ensemble
from ntkbatch._predict.predictors.inference import gp_inference
from ntkbatch._predict.predictors.moments import Gaussian
from ntkbatch._predict.predictors.ode import ODEState, gradient_descent
from ntkbatch._predict.scores import leave_one_out_error, log_marginal_likelihood
from ntkbatch._predict.search.result import SearchResult
from ntkbatch._predict.search.search import search

__all__ = [
    "AccuracyWarning",
    "Gaussian",
    "ODEState",
    "Posterior",
    "SearchResult",
    "fit",
    "gp_inference",
    "gradient_descent",
    "gradient_descent_mse",
    "gradient_descent_mse_ensemble",
    "leave_one_out_error",
    "load",
    "log_marginal_likelihood",
    "max_learning_rate",
    "search",
]
