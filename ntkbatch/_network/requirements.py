"""What a network asks of its input, which decides how the input's kernel is laid out."""

import dataclasses
import enum
from typing import NamedTuple


class Bool(enum.IntEnum):
    """Three-valued logic, for `Diagonal`.

    Example:
        >>> stax.Bool.NO < stax.Bool.MAYBE < stax.Bool.YES
        True
    """

    NO = 0
    MAYBE = 1
    YES = 2


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """Whether a layer can do without the covariances of unequal positions.

    `a >> b` (or `b << a`) describes two layers in series, and `a & b` two in parallel. It is true
    if a network that it describes is computed with `diagonal_spatial=True`.

    Attributes:
        input: YES if its output's diagonal follows from its input's diagonal; MAYBE if it does
            when the rest of the input is zero, as in pooling; otherwise NO.
        output: YES if it leaves no spatial axes; MAYBE if its output is zero off the diagonal,
            as ConvLocal's is; otherwise NO.

    Example:
        >>> flatten = stax.Diagonal(stax.Bool.YES, stax.Bool.YES)
        >>> bool(stax.Diagonal() >> flatten)
        True
    """

    input: Bool = Bool.YES
    output: Bool = Bool.NO

    def __rshift__(self, later: "Diagonal") -> "Diagonal":
        if self.output == Bool.YES:
            return self
        enough = Bool.MAYBE if self.output == Bool.MAYBE else Bool.YES
        return Diagonal(self.input if later.input >= enough else Bool.NO, later.output)

    def __lshift__(self, earlier: "Diagonal") -> "Diagonal":
        return earlier >> self

    def __and__(self, other: "Diagonal") -> "Diagonal":
        return Diagonal(min(self.input, other.input), min(self.output, other.output))

    def __bool__(self) -> bool:
        return self.input == Bool.YES and self.output != Bool.NO


ALL_PAIRS = Diagonal(Bool.NO, Bool.NO)
DEFAULT_AXES = {"batch_axis": 0, "channel_axis": -1}


class Requirements(NamedTuple):
    """The axes that a layer takes for examples and channels (None: any), and what it reads."""

    batch_axis: int | None = None
    channel_axis: int | None = None
    diagonal: Diagonal | None = Diagonal()
    """None if it reads no other entry than the one it writes, and leaves zeros as they are."""
    keeps_axes: bool = True
    """Whether axes keep their numbers, so that later layers' needs apply to the input too."""
    full_batch: bool = False
    """Whether it reads the covariance of two examples of one set."""
    opaque: bool = False
    """Whether it calls a function of the user's."""
    foreign: bool = False
    """Whether its kernel rule is the user's, and so may take any keyword and not be traceable."""
    centres: bool = False
    """Whether it may read its input's means, as a layer that subtracts them does."""
    skips_hidden: bool = False
    """Whether it steps over hidden positions, and so under a mask reads unequal ones."""
    overrides_axes: bool = False
    """Whether the call named an axis in place of the network's default one."""

    def with_axis(self, name: str, axis: int) -> "Requirements":
        """With the "batch_axis" or the "channel_axis" that a call names."""
        overrides = self.overrides_axes or getattr(self, name) == DEFAULT_AXES[name] != axis
        if name == "batch_axis":
            return self._replace(batch_axis=axis, overrides_axes=overrides)
        return self._replace(channel_axis=axis, overrides_axes=overrides)

    def then(self, later: "Requirements") -> "Requirements":
        """The needs of two layers in series: the earlier one decides."""
        first, second = self.diagonal, later.diagonal
        diagonal = second if first is None else first if second is None else first >> second
        both = self.beside(later)._replace(diagonal=diagonal)
        if self.keeps_axes:
            return both
        return both._replace(batch_axis=self.batch_axis, channel_axis=self.channel_axis)

    def beside(self, other: "Requirements") -> "Requirements":
        """The needs of two layers in parallel. Conflicts are reported by the layers themselves."""
        first, second = (Diagonal() if n.diagonal is None else n.diagonal for n in (self, other))
        return Requirements(
            other.batch_axis if self.batch_axis is None else self.batch_axis,
            other.channel_axis if self.channel_axis is None else self.channel_axis,
            None if self.diagonal is None and other.diagonal is None else first & second,
            self.keeps_axes and other.keeps_axes,
            self.full_batch or other.full_batch,
            self.opaque or other.opaque,
            self.foreign or other.foreign,
            self.centres or other.centres,
            self.skips_hidden or other.skips_hidden,
        )
