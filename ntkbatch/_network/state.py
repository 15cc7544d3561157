"""What passes from layer to layer: a kernel, or in a dry run only its description."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import covariance, symbolic
from ntkbatch._core.kernel import MATRICES, Kernel
from ntkbatch._core.sameness import pin
from ntkbatch._core.types import Shape
from ntkbatch._program import ops, unit_table, units

Changes = dict[str, object]
"""New values for some fields of a state."""
Keywords = dict[str, Any]
"""Those of a call that travel to its layers: `pattern`, `mask_constant`, and the user's own."""


class Draw(NamedTuple):
    """One draw of random weights. States that depend on none in common are independent."""

    name: str
    """Whose they are, such as "Dense at serial[2]"."""
    passes: tuple[str, ...] = ()
    """The `repeat` layers in an earlier pass of which they were drawn."""
    certain: bool = True
    """False if a state may or may not depend on them."""

    @property
    def identity(self) -> "Draw":
        return self._replace(certain=True)

    def __str__(self) -> str:
        return ", in an earlier pass of ".join((self.name, *self.passes))


# Among a state's `weights`, these say that its channels are not all alike in distribution.
RAW, UNEVEN = Draw("the input"), Draw("channels of unequal variance")


@dataclasses.dataclass
class Context:
    """What all the states of one call share: its keywords, and what the layers note about it."""

    keywords: Keywords = dataclasses.field(default_factory=dict)
    compares_sets: bool = False
    obstacle: str | None = None
    """See `Traits` for these two."""
    whole_positions: str | None = None
    """A layer that needs the input's mask to hide all channels of a position or none."""
    origins: weakref.WeakKeyDictionary[ops.Op, str] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    """The layer that each operation came from. The keys are weak, since they may hold tracers."""
    needs_means: bool = False
    """Whether a layer reads a state's `means`. If none does, they are not computed."""


@dataclasses.dataclass(frozen=True)
class KernelState(Kernel):
    """A `Kernel` inside a network. In a dry run, which checks and lowers it, arrays are None.

    Attributes:
        same: Which pairs of examples have identical outputs, (n1, n2).
        origin: The layer that last decided `is_gaussian`, for error messages.
        weights: The weights that each channel last came through.
        centred: Whether the outputs have mean zero although they are not Gaussian.
        means: For each set, the outputs' expected values, laid out as the outputs are. Channels
            that are alike in that share one entry. None if they are zero, unknown or not needed.
        has_means: Whether they are known.
        is_fixed: Whether the outputs are a function of the data alone, and so equal their means.
        uncorrelated: Whether unequal positions are known to have covariance zero.
        overrides_axes: Whether its axes hold for a layer that was left with the default ones.
        flaw: Why no layer can follow, if none can.
        who: The layer at work, for error messages.
        coefficients: What a layer with weights uses in place of its own, if the kernel has a unit.
        program: In a dry run, the operations that lead here from the input, or a clause that
            says why there are none.
    """

    same: Any = None
    origin: str = "the input"
    weights: frozenset[Draw] = frozenset()
    program: ops.Program | str = ()
    centred: bool = False
    means: Any = None
    has_means: bool = False
    is_fixed: bool = False
    uncorrelated: bool = False
    overrides_axes: bool = False
    flaw: str | None = None
    who: str = ""
    coefficients: ops.Affine | None = None
    context: Context = dataclasses.field(default_factory=Context)

    def replace(self, **changes: object) -> Self:
        # Several times faster than `dataclasses.replace`, and called for every layer.
        state = object.__new__(type(self))
        state.__dict__.update(self.__dict__, **changes)
        return state

    @property
    def is_dry(self) -> bool:
        return self.nngp is None

    def dry(self) -> Self:
        """Its description alone."""
        return self.replace(
            **dict.fromkeys(MATRICES), means=None, program="nothing is being lowered"
        )

    @property
    def spatial(self) -> Shape:
        """The sizes of the spatial axes."""
        others = (self.batch_axis, self.channel_axis)
        return tuple(size for axis, size in enumerate(self.shape1) if axis not in others)

    @property
    def has_mean_zero(self) -> bool:
        return self.is_gaussian or self.centred

    @property
    def is_masked(self) -> bool:
        """In a dry run from arrays: whether some of their entries may be hidden."""
        return self.context.keywords.get("mask_constant") is not None

    @property
    def is_masked_by_channel(self) -> bool:
        """Likewise, whether the mask may have more than one channel."""
        uneven = bool(self.weights & {RAW, UNEVEN})
        return self.is_masked and uneven and self.shape1[self.channel_axis] > 1

    @property
    def is_square(self) -> bool:
        """Whether x1 and x2 have the same spatial sizes."""
        return all(self.shape1[axis] == self.shape2[axis] for axis in covariance.spatial_axes(self))

    def require_no_flaw(self, who: str) -> None:
        if self.flaw is not None:
            raise ValueError(f"{who} cannot follow {self.origin}. {self.flaw}")

    def require_square(self, who: str) -> None:
        if not self.is_square:
            raise ValueError(
                f"{who} pairs equal positions, but its inputs for x1 and x2 have different "
                f"spatial sizes: their shapes are {self.shape1} and {self.shape2}. Pad one set to "
                "match the other, or pool globally first."
            )

    def hidden(self, mask1: Array | None, mask2: Array | None) -> Self:
        """With these masks, and zeros for the positions at which they hide every channel."""
        return self.replace(**covariance.masked(self, mask1, mask2))

    def each_set(self) -> list[tuple[Array, Array | None]]:
        """The means and the mask of x1, and then of x2. It has means, or mean zero."""
        masks = self.mask1, self.mask1 if self.cov2 is None else self.mask2
        means = self.means or [
            jnp.zeros(covariance.with_size(shape, self.channel_axis, 1), self.nngp.dtype)
            for shape in (self.shape1, self.shape2)
        ]
        return list(zip(means, masks, strict=True))

    def with_diagonal_spatial(self) -> Self:
        """With only the pairs of equal positions."""
        if self.diagonal_spatial or not self.spatial:
            return self
        cut = self.map(lambda matrix: spatial_diagonal(matrix, len(self.spatial)))
        return cut.replace(diagonal_spatial=True)

    def with_examples_mixed(self) -> Self:
        """After a linear map of the batch axis: only equal sets still have identical outputs."""
        n1, n2 = self.nngp.shape[:2]
        equal: Array | bool = False
        rows, columns = self.same.shape
        if symbolic.may_equal([rows], [columns]):
            square = symbolic.value(rows) == symbolic.value(columns)
            equal = square & (self.same | ~jnp.eye(rows, columns, dtype=bool)).all()
        return self.replace(same=jnp.eye(n1, n2, dtype=bool) & equal)

    def map(self, linear: Callable[[Array], Array]) -> Self:
        """Applies a linear map of the spatial axes to every matrix. A 0-d zero NTK stays so."""
        matrices = {name: getattr(self, name) for name in MATRICES}
        return self.replace(
            **{name: linear(m) for name, m in matrices.items() if m is not None and m.ndim}
        )

    def variances(self, cov: Array) -> Array:
        """The variance at each example and position, (n, *spatial), from `cov1` or `cov2`."""
        cov = self.of_each_example(cov)
        return cov if self.diagonal_spatial else spatial_diagonal(cov, len(self.spatial))

    def pinned(self) -> Self:
        """Makes the NNGP of identical examples equal their own covariance, to the last bit."""
        if self.same is None or not self.is_square:
            return self
        first = self.of_each_example(self.cov1)
        second = first if self.cov2 is None else self.of_each_example(self.cov2)
        same = self.same.reshape(self.same.shape + (1,) * (self.nngp.ndim - 2))
        # The two may differ by rounding. The larger is symmetric, and never makes a cosine < 1.
        own = jnp.maximum(first[:, None], second[None])
        return self.replace(nngp=pin(self.nngp, jnp.where(same, own, self.nngp)))

    def of_each_example(self, cov: Array) -> Array:
        """`cov1` or `cov2` with one batch axis."""
        return cov if self.diagonal_batch else jnp.moveaxis(jnp.diagonal(cov), -1, 0)


States: TypeAlias = KernelState | Sequence["States"]
"""What passes between two layers: one state, or nested lists or tuples of them."""


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A state whose matrices are held in a unit, which `ledger` knows by `value`."""

    k: KernelState
    value: unit_table.Value
    ledger: units.Ledger

    @property
    def unit(self) -> Array | int:
        return self.ledger.unit(self.value)

    def in_unit(self, unit: Array | int) -> KernelState:
        shift = 2 * (self.unit - unit)
        if isinstance(shift, int):  # Both are plain.
            return self.k
        means = jax.tree.map(lambda mean: units.times(mean, shift / 2), self.k.means)
        return self.k.map(lambda matrix: units.times(matrix, shift)).replace(means=means)

    def holding(self, k: KernelState, value: unit_table.Value = unit_table.PLAIN) -> "Scaled":
        return Scaled(k, value, self.ledger)

    def through(self, op: ops.Op) -> tuple[ops.Op, unit_table.Value]:
        """`op` with its coefficients changed to suit the units, and the value of its output."""
        (op,), value = self.ledger.through((op,), self.value, self.k.spatial)
        return op, value


ScaledStates: TypeAlias = Scaled | Sequence["ScaledStates"]


def spatial_diagonal(matrix: Array, count: int) -> Array:
    """Turns the last `count` pairs of axes, (H, H, W, W), into their diagonals, (H, W)."""
    lead = matrix.ndim - 2 * count
    sides = matrix.shape[lead::2]
    flat = matrix.reshape(*matrix.shape[:lead], *(side * side for side in sides))
    strides = (1,) * lead + tuple(side + 1 for side in sides)
    return lax.slice(flat, (0,) * flat.ndim, flat.shape, strides)


def at_equal_positions(matrix: Array, count: int) -> Array:
    """True where the last `count` pairs of axes have equal indices. Broadcasts to `matrix`."""
    lead = matrix.ndim - 2 * count
    grid = np.indices((1,) * lead + matrix.shape[lead:], sparse=True)
    equal = jnp.ones((1,) * matrix.ndim, bool)
    for rows, columns in zip(grid[lead::2], grid[lead + 1 :: 2], strict=True):
        equal &= rows == columns
    return equal


def spread(first: Array, second: Array, *, batch: bool, spatial: bool) -> tuple[Array, Array]:
    """Reshapes two (n, *spatial) arrays to broadcast as the two sides of a kernel's entries.

    `batch` and `spatial` say which of the kernel's axes come in pairs.
    """
    paired = (batch,) + (spatial,) * (first.ndim - 1)

    def side(values: Array, step: int) -> Array:
        axes = zip(values.shape, paired, strict=True)
        return values.reshape([s for n, pair in axes for s in ((n, 1)[::step] if pair else (n,))])

    return side(first, 1), side(second, -1)
