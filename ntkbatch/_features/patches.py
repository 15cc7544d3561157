"""The steps of a network with pools, whose landmarks are patches inside each activation."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from ntkbatch._features import landmarks, program, sample, steps
from ntkbatch._features.steps import Features, Step, Steps
from ntkbatch._features.widths import Widths
from ntkbatch._program import ops

_join = jax.jit(steps.joined)
_diagonal = jax.jit(steps.Activate.diagonal)
_POOLS = ops.AvgPool, ops.GlobalAvgPool


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """The steps so far, and a way to take the sample through them."""

    steps: Steps
    outline: Features
    """The shapes of a block after them."""
    start: Callable[[int], Features]
    run: Callable[[Steps, Features], Features]
    pending: Steps = ()
    """Those that `start` has yet to go through. They are compiled together."""

    def then(self, *more: Step) -> "Draft":
        outline = jax.eval_shape(steps.run, more, self.outline)
        return Draft(self.steps + more, outline, self.start, self.run, self.pending + more)

    def starting(self, start: Callable[[int], Features]) -> "Draft":
        """With another way to its blocks, which leaves no steps pending."""
        return dataclasses.replace(self, start=start, pending=())

    def block(self, index: int) -> Features:
        return self.run(self.pending, self.start(index)) if self.pending else self.start(index)

    @property
    def positions(self) -> int:
        return math.prod(self.outline.nngp.shape[1:-1])

    @property
    def width(self) -> int:
        return self.outline.nngp.shape[-1]


@dataclasses.dataclass
class Builder:
    """Turns each operation into steps, with what it learns from the sample's features there."""

    widths: Widths
    examples: int
    cache: sample.Cache
    dtype: np.dtype
    rng: np.random.Generator
    spare: Callable[[int], int]
    """The memory that is left beside so many bytes. It raises if they do not fit."""

    def network(self, draft: Draft, lowered: ops.Program, get: str) -> Steps:
        body, weights, readout = program.split_readout(lowered, get)
        mix, rank = self._put(weights), self.widths.rank
        if body and program.is_activation(body[-1]):
            draft = self._through(draft, body[:-1])
            pools = _leading_pools(readout)
            readout = readout[len(pools) :]
            draft = self._last_activation(draft, body[-1], mix, pools, readout)
        else:
            draft = self._through(draft, body).then(steps.Mix(mix))
        return self._narrowed(self._through(draft, readout), rank, is_last=True).steps

    def _through(self, draft: Draft, todo: ops.Program) -> Draft:
        while todo:
            op, todo = todo[0], todo[1:]
            if program.is_activation(op):
                pools = _leading_pools(todo)
                draft, todo = self._activation(draft, op, pools), todo[len(pools) :]
            else:
                draft = self._linear(draft, op)
        return draft

    def _linear(self, draft: Draft, op: ops.Op) -> Draft:
        match op:
            case ops.Affine():
                taps = math.prod(op.window.shape) if op.window else 1
                w, gain = (self._root(c / taps) for c in (op.w_var, op.ntk_gain))  # type: ignore[operator]
                draft = draft.then(steps.Scale(self._put(0) if w is None else w, gain))
                if taps > 1:
                    draft = self._narrowed(draft, self.widths.channels(draft.positions))
                return draft.then(
                    steps.Gather(op.window, *map(self._root, (op.b_var, op.ntk_bias)))
                )
            case ops.Sum():
                return self._sum(draft, op)
            case ops.Normalize():
                return draft.then(
                    steps.Normalize(self._put(np.square(op.floor)), op.over_positions)
                )
            case ops.Flatten():
                return self._narrowed(draft, self._flat_width(draft)).then(steps.Flatten())
        return draft.then(_pool(op))

    def _sum(self, draft: Draft, op: ops.Sum) -> Draft:
        draft = self._kept(self._narrowed(draft, self.widths.patch(draft.positions)))
        root = dataclasses.replace(draft, steps=())
        ends = [self._through(root, branch) for branch in op.branches]
        summed = draft.then(steps.Sum(tuple(end.steps for end in ends)))
        return summed.starting(lambda i: _join([end.block(i) for end in ends]))

    def _activation(self, draft: Draft, op: ops.Op, pools: ops.Program) -> Draft:
        draft, whiten = self._compared(draft, op, self.widths.landmarks(draft.positions), None)
        draft = draft.then(*map(_pool, pools))
        count = self.widths.channels(draft.positions)
        return self._whitened(draft, whiten, count, keeps_variance=not pools)

    def _last_activation(
        self, draft: Draft, op: ops.Op, mix: jax.Array, pools: ops.Program, readout: ops.Program
    ) -> Draft:
        """Its landmarks are the map's columns, unless later steps join several positions."""
        rank, pooled = self.widths.rank, draft.then(*map(_pool, pools))
        if pooled.positions == 1:
            biases = sum(isinstance(op, ops.Affine) and bool(op.b_var) for op in readout)
            width = max(rank - biases, 1)
            count, allowed = self.widths.last_landmarks(width, self.examples), self.spare(0)
            while count > width and allowed < landmarks.principal_bytes(
                _rows_for(count), count, self.dtype
            ):
                count = max(3 * count // 4, width)
        else:
            count, width = self.widths.landmarks(draft.positions), self._flat_width(pooled)
        draft, whiten = self._compared(draft, op, count, mix)
        return self._whitened(draft.then(*map(_pool, pools)), whiten, width, keeps_variance=False)

    def _compared(
        self, draft: Draft, op: ops.Op, count: int, mix: jax.Array | None
    ) -> tuple[Draft, Features]:
        """With the kernels of at most `count` landmarks, and the matrices that whiten those."""
        narrow, wide = self.widths.patch(draft.positions), draft.width
        if narrow * (wide + count) < 0.8 * wide * count or wide > 9 * narrow:
            draft = self._narrowed(draft, narrow)
        points = self._rows(draft, self.widths.candidates(count), count)
        on_device, rule = jax.device_put(points), program.formula(op)

        def step_at(index: np.ndarray) -> steps.Activate:
            nngp, ntk, _ = jax.tree.map(lambda a: self._put(a[index].T), points)
            return steps.Activate(rule, nngp, ntk, mix)

        def total(kernels: Features) -> np.ndarray:
            return sum(sample.checked(k) for k in kernels[:2] if k is not None)  # type: ignore[return-value]

        diagonal = total(_diagonal(step_at(np.zeros(1, int)), on_device))[:, 0]
        chosen = landmarks.choose(
            lambda index: total(draft.run((step_at(index),), on_device)), diagonal, count, self.rng
        )
        step = step_at(chosen)
        own = draft.run((step,), jax.tree.map(lambda a: a[chosen], points))._replace(lost=None)
        return draft.then(step), jax.tree.map(lambda k: landmarks.whitening(np.asarray(k)), own)

    def _whitened(self, draft: Draft, whiten: Features, count: int, keeps_variance: bool) -> Draft:
        def reduced(kernels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
            features = landmarks.precise_product(kernels, matrix)
            return matrix @ landmarks.principal(features, count, self._tolerance(draft))

        if draft.width > count:
            whiten = jax.tree.map(reduced, self._rows(draft, _rows_for(draft.width)), whiten)
        common: tuple[np.ndarray, ...] = ()
        if draft.positions == 1:  # Elsewhere only the large components are kept.
            rows = self._rows(draft, landmarks.COMMON_ROWS).nngp
            common = landmarks.common_part(np.asarray(rows), np.asarray(whiten.nngp))
        nngp, ntk, _ = jax.tree.map(self._put, whiten)
        step = steps.Whiten(nngp, ntk, keeps_variance, *map(self._put, common))
        return self._kept(draft.then(step))

    def _narrowed(self, draft: Draft, count: int, is_last: bool = False) -> Draft:
        """With at most `count` features of each kind: their principal components."""
        widest = max(part.shape[-1] for part in draft.outline[:2] if part is not None)
        if widest <= count:
            return draft
        nngp, ntk, _ = jax.tree.map(
            lambda rows: (
                self._put(landmarks.principal(rows, count, self._tolerance(draft)))
                if rows.shape[1] > count
                else None
            ),
            self._rows(draft, _rows_for(min(widest, 3 * count // 2 if is_last else 4 * count))),
        )
        return self._kept(draft.then(steps.Project(nngp, ntk, not is_last)))

    def _tolerance(self, draft: Draft) -> float:
        """Few features cost little where no positions are left, and there each one counts."""
        return self.widths.tolerance if draft.positions > 1 else 0.0

    def _flat_width(self, draft: Draft) -> int:
        """What each position may keep, if all are to be joined."""
        return max(4 * self.widths.rank // draft.positions, 8)

    def _rows(self, draft: Draft, count: int, choosing: int = 0) -> Features:
        """A sample of positions, for `choosing` so many landmarks, or else for their components."""
        shape, rows = draft.outline.nngp.shape[:-1], min(count, self.examples * draft.positions)
        width = sum(part.shape[-1] for part in draft.outline[:2] if part is not None)
        if choosing:
            needed = landmarks.peak_bytes(rows, width, choosing, self.dtype)
        else:
            needed = landmarks.principal_bytes(rows, width, self.dtype)
        self.cache.shrink(self.spare(needed) // 2)
        return sample.positions(draft.block, self.examples, shape, count, self.rng)

    def _kept(self, draft: Draft) -> Draft:
        """Its blocks are not computed again while there is room for them."""

        def start(index: int) -> Features:
            return self.cache.get((draft, index), functools.partial(draft.block, index))

        return draft.starting(start) if draft.pending else draft

    def _root(self, square: jax.typing.ArrayLike) -> jax.Array | None:
        return self._put(np.sqrt(square)) if square else None

    def _put(self, value: jax.typing.ArrayLike) -> jax.Array:
        return jax.device_put(np.asarray(value, self.dtype, order="C"))


def _rows_for(width: int) -> int:
    """How many rows are enough to find the principal components of this many columns."""
    return max(min(16 * width, 4096), width)


def _leading_pools(todo: ops.Program) -> ops.Program:
    """Whitening is linear, so it can wait for these, which leave it fewer positions."""
    count = next((i for i, op in enumerate(todo) if not isinstance(op, _POOLS)), len(todo))
    return todo[:count]


def _pool(op: ops.Op) -> steps.Pool:
    if isinstance(op, ops.AvgPool):
        return steps.Pool(op.window, op.normalize_edges)
    return steps.Pool(None)
