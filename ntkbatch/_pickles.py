"""Pickles that outlive a change to the package's modules.

Format 2 holds an object as `restore(2, name, fields)`. The name is the public one where there is
one, and the fields of a layer or a predictor are the arguments that made it. Format 1 is Python's
default, which names the private module that a class was in. Those modules are kept as aliases.

A class that users can come to pickle is listed in `_BY_FIRST_MODULE` or `_MADE_BY`, or exported by
`stax`. If its fields change, `restore` is the place to upgrade older ones.
"""

import collections
import copyreg
import dataclasses
import enum
import sys
import types
from collections.abc import Callable
from types import SimpleNamespace

import jax

from ntkbatch import predict, stax
from ntkbatch._core import arguments, get, kernel
from ntkbatch._empirical import kernel_fns, methods, mixed, models
from ntkbatch._engine import options
from ntkbatch._engine.batch import BatchedKernel, tiler_of
from ntkbatch._engine.planning import plan
from ntkbatch._features.feature_map import FeatureMap
from ntkbatch._layers import custom, linear
from ntkbatch._network import kernel_fn, static_function
from ntkbatch._predict import outputs, ridge, training
from ntkbatch._predict.kernels import source
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.posteriors import posterior
from ntkbatch._predict.predictors import descent, ensemble, inference, ode
from ntkbatch._predict.search import result
from ntkbatch._runtime import memory

FORMAT = 2


def _of(module: types.ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


# For each module of format 1, what its pickles name there, and what that is now.
_BY_FIRST_MODULE: dict[str, dict[str, object]] = {
    "_core.get": _of(get, "_rebuild"),
    "_core.kernel": _of(kernel, "Kernel"),
    "_empirical.kernels": _of(kernel_fns, "EmpiricalKernels EmpiricalNngp EmpiricalNtk"),
    "_empirical.methods": _of(methods, "NtkImplementation"),
    "_empirical.mixed": _of(mixed, "Mixed"),
    "_empirical.models": _of(
        models, "Model _Equinox _Function _Keras _Linen _Nnx _Unchanging _read_keras _read_nnx"
    ),
    "_engine.batch": {"BatchedKernel": BatchedKernel},
    "_engine.memory": _of(memory, "MemoryBudgetError"),
    "_engine.options": {"Options": options.BatchOptions},
    "_engine.plan": _of(plan, "Plan"),
    "_layers.activations": _of(stax, "ABRelu Abs Erf LeakyRelu Relu Sigmoid_like"),
    "_layers.affine": _of(stax, "Conv Dense"),
    "_layers.arguments": _of(arguments, "Constant"),
    "_layers.attention": _of(stax, "AttentionMechanism GlobalSelfAttention PositionalEmbedding"),
    "_layers.branching": _of(stax, "FanOut Identity"),
    "_layers.combinators": _of(stax, "parallel serial"),
    "_layers.convolutions": _of(stax, "ConvLocal ConvTranspose"),
    "_layers.custom": _of(custom, "Custom"),
    "_layers.elementwise": _of(stax, "Elementwise ElementwiseNumerical"),
    "_layers.exponentials": _of(stax, "Cos Exp Gabor Gaussian Rbf Sin"),
    "_layers.graphs": _of(stax, "Aggregate AggregateImplementation"),
    "_layers.held": {"Held": static_function.StaticFunction},
    "_layers.kernel_fn": _of(kernel_fn, "KernelFn"),
    "_layers.linear": _of(linear, "DotGeneral ImageResize Index _Slice"),
    "_layers.masks": _of(stax, "MaskedArray"),
    "_layers.merging": _of(stax, "FanInConcat FanInProd FanInSum"),
    "_layers.needs": _of(stax, "Bool Diagonal"),
    "_layers.pooling": _of(stax, "AvgPool Flatten GlobalAvgPool GlobalSumPool SumPool"),
    "_layers.powers": _of(stax, "ExpNormalized Hermite Monomial Polynomial RectifiedMonomial Sign"),
    "_layers.regularizers": _of(stax, "Dropout LayerNorm"),
    "_layers.repetition": _of(stax, "repeat"),
    "_layers.sigmoids": _of(stax, "Gelu Tanh"),
    "_layers.windows": _of(stax, "Padding"),
    "_predict.moments": _of(predict, "Gaussian"),
    "_predict.ode": _of(predict, "ODEState"),
    "_predict.precision": _of(precision, "Double"),
    "_predict.reports": _of(predict, "AccuracyWarning"),
}
_CLASSES: dict[str, type] = {
    "predict." * path.startswith("_predict") + name: value  # Both have a `Gaussian`.
    for path, names in {"stax": vars(stax), **_BY_FIRST_MODULE}.items()
    for name, value in names.items()
    if isinstance(value, type)
}
# These are made again by a function, whose arguments their `__getstate__` gives.
_MADE_BY: dict[str, tuple[type, Callable[..., object]]] = {
    "FeatureMap": (FeatureMap, FeatureMap._from_fields),
    "predict.Posterior": (predict.Posterior, posterior.unpickled),
    "predict.SearchResult": (predict.SearchResult, result.unpickled),
    "predict.gp_inference": (inference.Inference, predict.gp_inference),
    "predict.gradient_descent": (ode.GradientFlow, predict.gradient_descent),
    "predict.gradient_descent_mse": (descent.Descent, predict.gradient_descent_mse),
    "predict.gradient_descent_mse_ensemble": (
        ensemble.Ensemble,
        predict.gradient_descent_mse_ensemble,
    ),
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}
_NAMES |= {cls: name for name, (cls, _) in _MADE_BY.items()}

Fields = dict[str, object]


def register() -> None:
    """Makes `pickle` write format 2, and find what format 1 names."""
    for cls in _NAMES:
        copyreg.pickle(cls, _reduce)
    for name, fields_of in _FIRST_FIELDS.items():
        _upgrade_with(fields_of, *_MADE_BY[name])
    for path, names in [*_BY_FIRST_MODULE.items(), *_FIRST_PARTS.items()]:
        name = f"ntkbatch.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)


def restore(version: int, name: str, fields: Fields) -> object:
    """The object that was pickled with these fields."""
    if version > FORMAT or name not in _CLASSES | _MADE_BY:
        raise ValueError(f"This pickle of a {name} is from a later release. Upgrade ntkbatch.")
    if name in _MADE_BY:
        return _MADE_BY[name][1](**fields)
    cls = _CLASSES[name]
    if issubclass(cls, enum.Enum | tuple | Exception | BatchedKernel):
        build: Callable[..., object] = cls
        return build(*fields.pop("args", ()), **fields)  # type: ignore[misc]
    # Not by its constructor, which would refuse the stacked hyperparameters that `vmap` returns.
    value: object = object.__new__(cls)
    vars(value).update(fields)
    return value


def _reduce(value: object) -> tuple[Callable[..., object], tuple[int, str, Fields]]:
    return restore, (FORMAT, _NAMES[type(value)], _fields(value))


def _fields(value: object) -> Fields:
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if isinstance(value, Exception):
        return {"args": value.args, **{k: v for k, v in vars(value).items() if k[0] != "_"}}
    if isinstance(value, BatchedKernel):
        tiler = tiler_of(value)
        return {"kernel_fn": tiler.kernel_fn, "options": tiler.options, "out": tiler.out}
    return value.__getstate__() or {}  # type: ignore[return-value]


# In format 1 a predictor is pickled with its private parts. They are only read, for their fields.
_FIRST_PARTS: dict[str, dict[str, object]] = {
    "_predict.descent": {"_Descent": descent.Descent},
    "_predict.ensemble": {"_Ensemble": ensemble.Ensemble},
    "_predict.gradients": {"Stop": collections.namedtuple("Stop", "tolerance max_passes")},
    "_predict.inference": {"_Inference": inference.Inference},
    "_predict.ode": {"_Flow": ode.GradientFlow},
    "_predict.outputs": _of(outputs, "Outputs"),
    "_predict.posterior": {
        "Posterior": posterior.Posterior,
        "Solution": collections.namedtuple(
            "Solution", "weights lower log_likelihood jitter residual passes"
        ),
    },
    "_predict.ridge": _of(ridge, "Ridge"),
    "_predict.source": {"Examples": ExampleSet, **_of(source, "Source _Static")},
    "_predict.training": _of(training, "Training"),
}


def _upgrade_with(
    fields_of: Callable[[SimpleNamespace], Fields], cls: type, make: Callable[..., object]
) -> None:
    def upgrade(self: object, state: Fields) -> None:
        vars(self).update(vars(make(**fields_of(SimpleNamespace(**state)))))

    cls.__setstate__ = upgrade  # type: ignore[attr-defined]  # Only format 1 calls it.


def _ridge(old: SimpleNamespace) -> Fields:
    return {"diag_reg": old.diag_reg, "diag_reg_absolute_scale": old.absolute}


def _labels(old: SimpleNamespace) -> Fields:
    form = old._training.outputs
    return {"y_train": jax.tree.map(form.array, old._training.y), "trace_axes": form.traced}


def _kernel(old: SimpleNamespace, matrix: object) -> object:
    return jax.tree.map(old._training.outputs.covariance, matrix)


def _function(old: SimpleNamespace) -> tuple[BatchedKernel, Fields]:
    """The kernel function and its keywords."""
    function = old.foreign.__wrapped__ if old.ours is None else old.ours
    leaves = zip(old.static.leaves, old.arrays, strict=True)
    keywords = old.static.treedef.unflatten(s if a is None else a for s, a in leaves)
    pairs = {name: (rows, None) for name, rows in old.train.paired.items()}
    options = dataclasses.replace(old.options, to_disk=old.out is not None)
    return BatchedKernel(function, options, old.out), keywords | pairs


def _descent(old: SimpleNamespace) -> Fields:
    given = {"k_train_train": _kernel(old, old._kernel), "learning_rate": old._learning_rate}
    return given | _labels(old) | _ridge(old._training.regularizer)


def _flow(old: SimpleNamespace) -> Fields:
    given = {"loss": old._loss, "learning_rate": old._rate, "momentum": old._momentum}
    return given | _labels(old) | {"k_train_train": _kernel(old, old._kernel)}


def _inference(old: SimpleNamespace) -> Fields:
    kernels = {name: _kernel(old, matrix) for name, matrix in old._kernels.items()}
    given = {"k_train_train": kernels[""] if "" in kernels else SimpleNamespace(**kernels)}
    return given | _labels(old) | _ridge(old._training.regularizer)


def _ensemble(old: SimpleNamespace) -> Fields:
    kernel_fn, keywords = _function(old._source)
    given = {"kernel_fn": kernel_fn, "x_train": old._source.train.x}
    given |= {"learning_rate": old._learning_rate}
    return keywords | given | _labels(old) | _ridge(old._training.regularizer)


def _posterior(old: SimpleNamespace) -> Fields:
    kernel_fn, keywords = _function(old._source)
    given = {"kernel_fn": kernel_fn, "keywords": keywords, "x": old._source.train.x}
    given |= {"label_shape": old._label_shape, "noise": old._ridge.noise} | _ridge(old._ridge)
    return vars(old) | given | old._stop._asdict() | old._solution._asdict()


_FIRST_FIELDS: dict[str, Callable[[SimpleNamespace], Fields]] = {
    "predict.Posterior": _posterior,
    "predict.gp_inference": _inference,
    "predict.gradient_descent": _flow,
    "predict.gradient_descent_mse": _descent,
    "predict.gradient_descent_mse_ensemble": _ensemble,
}
