"""Pickles that outlive a change to the package's modules.

Format 2 holds an object as `restore(2, name, fields)`. The name is the public one where there is
one, and a layer's fields are its constructor's arguments. Format 1 is Python's default, which names
the private module that a class was in. Those modules are kept here, as aliases.

A class that users can come to pickle is listed in `_BY_FIRST_MODULE`, or exported by `stax`. If its
fields change, `restore` is the place to upgrade older ones.
"""

import copyreg
import enum
import sys
import types
from collections.abc import Callable

from ntkbatch import stax
from ntkbatch._core import arguments, get, kernel
from ntkbatch._empirical import kernel_fns, methods, mixed, models
from ntkbatch._engine import options
from ntkbatch._engine.batch import BatchedKernel, tiler_of
from ntkbatch._engine.planning import plan
from ntkbatch._layers import custom, linear
from ntkbatch._network import kernel_fn, static_function
from ntkbatch._predict import (
    descent,
    ensemble,
    inference,
    moments,
    ode,
    outputs,
    posterior,
    precision,
    reports,
    ridge,
    source,
    training,
)
from ntkbatch._predict.solvers import conjugate_gradients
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
    "_engine.options": _of(options, "Options"),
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
    "_predict.descent": _of(descent, "_Descent"),
    "_predict.ensemble": _of(ensemble, "_Ensemble"),
    "_predict.gradients": _of(conjugate_gradients, "Stop"),
    "_predict.inference": _of(inference, "_Inference"),
    "_predict.moments": _of(moments, "Gaussian"),
    "_predict.ode": _of(ode, "ODEState _Flow"),
    "_predict.outputs": _of(outputs, "Outputs"),
    "_predict.posterior": _of(posterior, "Posterior Solution"),
    "_predict.precision": _of(precision, "Double"),
    "_predict.reports": _of(reports, "AccuracyWarning"),
    "_predict.ridge": _of(ridge, "Ridge"),
    "_predict.source": _of(source, "Examples Source _Static"),
    "_predict.training": _of(training, "Training"),
}
_CLASSES: dict[str, type] = {
    "predict." * path.startswith("_predict") + name: value  # Both have a `Gaussian`.
    for path, names in {"stax": vars(stax), **_BY_FIRST_MODULE}.items()
    for name, value in names.items()
    if isinstance(value, type)
}
_NAMES = {cls: name for name, cls in _CLASSES.items()}

Fields = dict[str, object]


def register() -> None:
    """Makes `pickle` write format 2, and find what format 1 names."""
    for cls in _NAMES:
        copyreg.pickle(cls, _reduce)
    for path, names in _BY_FIRST_MODULE.items():
        name = f"ntkbatch.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)


def restore(version: int, name: str, fields: Fields) -> object:
    """The object that was pickled with these fields."""
    if version > FORMAT or name not in _CLASSES:
        raise ValueError(f"This pickle of a {name} is from a later release. Upgrade ntkbatch.")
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
