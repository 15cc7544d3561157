"""A map's steps as plain data, which is how files and pickles hold them.

A step is its kind and the arguments of its constructor. The code of the activations is not among
them: each is taken from the network again, in the order in which they run.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ntkbatch._features import program, steps
from ntkbatch._features.steps import Step, Steps
from ntkbatch._network.kernel_fn import KernelFn
from ntkbatch._program import ops

Record = dict[str, Any]
_KINDS: dict[str, type[Step]] = {
    "activate": steps.Activate,
    "compare": steps.Compare,
    "flatten": steps.Flatten,
    "gather": steps.Gather,
    "mix": steps.Mix,
    "normalize": steps.Normalize,
    "pool": steps.Pool,
    "project": steps.Project,
    "read": steps.Read,
    "scale": steps.Scale,
    "sum": steps.Sum,
    "whiten": steps.Whiten,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def records_of(todo: Steps) -> list[Record]:
    return [_record(step) for step in todo]


def _record(step: Step) -> Record:
    record: Record = {"kind": _NAMES[type(step)]}
    for name in inspect.signature(type(step)).parameters:
        value = getattr(step, name)
        if name == "branches":
            record[name] = [records_of(branch) for branch in value]
        elif isinstance(value, ops.Window):
            record[name] = tuple(value)
        elif name not in ("op", "kernel_fn"):
            record[name] = np.asarray(value) if isinstance(value, jax.Array) else value
    return record


def steps_of(records: list[Record], kernel_fn: KernelFn, lowered: ops.Program) -> Steps:
    activations = [op for op in program.walk(lowered) if program.is_activation(op)]
    return _steps(records, kernel_fn, iter(activations))


def _steps(records: list[Record], kernel_fn: KernelFn, activations: Iterator[ops.Op]) -> Steps:
    found = []
    for record in records:
        fields = {
            k: jax.device_put(v) if isinstance(v, np.ndarray) else v for k, v in record.items()
        }
        kind = _KINDS[fields.pop("kind")]
        if fields.get("window"):
            fields["window"] = ops.Window(*fields["window"])
        if kind is steps.Sum:
            fields["branches"] = tuple(
                _steps(b, kernel_fn, activations) for b in fields["branches"]
            )
        elif kind is steps.Compare:
            fields["kernel_fn"] = kernel_fn
        elif kind is steps.Activate:
            if (op := next(activations, None)) is None:
                raise ValueError(
                    "The feature map has more activations than `kernel_fn`. Pass the function "
                    "that it was built from."
                )
            fields["op"] = program.formula(op)
        found.append(kind(**fields))
    return tuple(found)
