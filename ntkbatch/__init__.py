"""Kernels of infinitely wide neural networks, within a memory limit."""

from ntkbatch import _pickles, _version, predict, stax
from ntkbatch._alias.modules import alias_neural_tangents
from ntkbatch._core.kernel import Kernel
from ntkbatch._empirical.expansions import linearize, taylor_expand
from ntkbatch._empirical.kernel_fns import (
    empirical_kernel_fn,
    empirical_nngp_fn,
    empirical_ntk_fn,
    empirical_ntk_vp_fn,
)
from ntkbatch._empirical.methods import NtkImplementation
from ntkbatch._empirical.monte_carlo import monte_carlo_kernel_fn
from ntkbatch._engine.batch import batch
from ntkbatch._engine.planning.plan import Plan
from ntkbatch._engine.sweep import sweep
from ntkbatch._environment import print_environment_info
from ntkbatch._export.export import export
from ntkbatch._features.feature_map import FeatureMap, feature_map
from ntkbatch._runtime.memory import MemoryBudgetError

_pickles.register()

__version__ = _version.VERSION
__all__ = [
    "FeatureMap",
    "Kernel",
    "MemoryBudgetError",
    "NtkImplementation",
    "Plan",
    "alias_neural_tangents",
    "batch",
    "empirical_kernel_fn",
    "empirical_nngp_fn",
    "empirical_ntk_fn",
    "empirical_ntk_vp_fn",
    "export",
    "feature_map",
    "linearize",
    "monte_carlo_kernel_fn",
    "predict",
    "print_environment_info",
    "stax",
    "sweep",
    "taylor_expand",
]
