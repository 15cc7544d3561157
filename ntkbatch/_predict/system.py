"""The linear system of a training set that is too large to factorize."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import compat
from ntkbatch._predict import reports, ridge
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solver_choice import Choice
from ntkbatch._predict.solvers import conjugate_gradients, nystrom
from ntkbatch._predict.solvers.conjugate_gradients import Outcome, Stop
from ntkbatch._predict.source import Source
from ntkbatch._runtime import processes


class System:
    """(K + ridge + jitter diag(K)) x = b.

    Each pass computes K's tiles again, or reads them from `out`. To be made and used inside
    `Source.run`.
    """

    def __init__(
        self, source: Source, name: Any, regularizer: Ridge, jitter: Any, choice: Choice
    ) -> None:
        self._name, self._progress = name, source.progress
        self._source = source.with_options(memory_limit=choice.tile_bytes, progress=False)
        reads = source.out is not None and not compat.is_tracing()
        writer = source.with_options(memory_limit=choice.tile_bytes)  # A pass holds a chunk.
        self._stored = writer.stored((name,))[name] if reads else None
        if self._stored is None:
            diagonal = self._source.diagonal(name, source.train)
        else:
            source.require_square(self._stored.shape)
            diagonal = jnp.asarray(self._stored.vindex[(np.arange(source.count),) * 2], float)
        reports.require_finite(diagonal, "The training set's kernel", ridge.FINITE_KERNEL)
        self._shift = regularizer.shift(diagonal) + jitter * diagonal

        roomy = self._source.with_options(memory_limit=choice.tile_bytes + choice.block_bytes)

        def entries(*indices: Any) -> Any:
            if self._stored is not None:
                return jnp.asarray(self._stored.oindex[indices], float)
            sets = (source.train.take(index, source.axis) for index in indices)
            return jnp.asarray(roomy.kernels((name,), *sets)[name], float)

        self._preconditioner = nystrom.build(
            entries, choice.rank, diagonal, self._shift, self._progress
        )

    def solve(self, b: Any, stop: Stop) -> tuple[Any, Outcome]:
        arguments = self.times, self._preconditioner, b, stop, self._progress, self._agreed
        return conjugate_gradients.solve(*arguments)

    def times(self, v: Any) -> Any:
        v = self._agreed(v)
        if self._stored is None:
            product = self._source.products((self._name,), None, v)[self._name]
        else:
            product = _stored_times(self._stored, np.asarray(v))
        return jnp.asarray(product, v.dtype) + self._shift[:, None] * v

    def _agreed(self, value: Any) -> Any:
        """Process 0's, since devices of different kinds may round differently."""
        if not self._source.is_shared or compat.is_tracing():
            return value
        return jnp.asarray(processes.gathered(np.asarray(value))[0])


def _stored_times(stored: Any, v: np.ndarray) -> np.ndarray:
    """Reads the chunks of one triangle, which the processes share out."""
    side = max(stored.chunks)
    spans = [slice(start, start + side) for start in range(0, len(v), side)]
    pairs = itertools.combinations_with_replacement(spans, 2)
    total = np.zeros(v.shape)
    for rows, columns in itertools.islice(pairs, jax.process_index(), None, jax.process_count()):
        block = stored[rows, columns]
        total[rows] += block @ v[columns]
        if rows != columns:
            total[columns] += block.T @ v[rows]
    return processes.gathered(total).sum(0)
