"""Finds the layer whose operation makes a backend decline a program."""

import bisect
from collections.abc import Callable, Mapping

from ntkbatch._backends.protocol import Backend, Workload
from ntkbatch._program import ops, structure
from ntkbatch._program.ops import Program

Origins = Mapping[ops.Op, str]
"""The layer that each operation came from, such as "Sin at serial[3]"."""


def culprit(
    backend: Backend, program: Program, workload: Workload, obstacle: str, origins: Origins
) -> str | None:
    """The layer that ends the shortest start of `program` that meets the same obstacle.

    None if the simplest program meets it too, so that the device or the type is the cause.
    """
    if backend.obstacle((ops.scaling(1.0),), workload._replace(example_shape=(1,))) == obstacle:
        return None
    # A pool at the end makes a backend ask more of all that precedes it.
    end = ops.GlobalAvgPool() if structure.pools(program) else ops.Flatten()
    return _first(program, lambda p: backend.obstacle((*p, end), workload) == obstacle, origins)


def _first(program: Program, fails: Callable[[Program], bool], origins: Origins) -> str | None:
    index = bisect.bisect(range(1, len(program)), False, key=lambda n: fails(program[:n]))
    start, op = program[:index], program[index]
    if isinstance(op, ops.Sum):

        def fails_as_branch(branch: Program) -> bool:
            return fails((*start, ops.Sum((branch,))))

        for branch in op.branches:
            if branch and fails_as_branch(branch):
                return _first(branch, fails_as_branch, origins)
    return next((origins[op] for op in program[index::-1] if op in origins), None)
