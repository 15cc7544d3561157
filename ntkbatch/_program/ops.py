"""The operations that fused stages are written in.

A layer describes its kernel rule as these, and the fused backends read nothing else. Inputs are
laid out as (examples, *spatial, channels). K is the NNGP and T the NTK. Coefficients are scalars,
possibly traced; which code runs depends on classes and static fields alone.
"""

from typing import NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ntkbatch._core.node import Node
from ntkbatch._program.pair import Pair


class Window(NamedTuple):
    """A sliding window, with one entry per spatial axis in the input's own order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str  # "VALID", "SAME", "CIRCULAR" or "CAUSAL"
    dilation: tuple[int, ...] | None = None
    """How far apart its entries are. None means 1. A pool has neither this nor "CAUSAL"."""

    @property
    def pads_with_zeros(self) -> bool:
        return self.padding in ("SAME", "CAUSAL")

    def taps(self, i: int) -> range:
        """How far each entry along its `i`-th axis is from the first."""
        apart = self.dilation[i] if self.dilation and self.shape[i] > 1 else 1
        return range(0, (self.shape[i] - 1) * apart + 1, apart)

    def span(self, i: int) -> int:
        """How many positions it stretches over along that axis."""
        return self.taps(i).stop

    def places(self, i: int, length: int) -> int:
        """How many times it stops along its `i`-th axis, on an input of this length."""
        room = length - self.span(i) if self.padding == "VALID" else length - 1
        return room // self.strides[i] + 1

    def margins(self, i: int, length: int) -> tuple[int, int]:
        """The padding before and after. An odd entry goes at the end."""
        if self.padding == "CAUSAL":
            return self.span(i) - 1, 0
        total = max((self.places(i, length) - 1) * self.strides[i] + self.span(i) - length, 0)
        return total // 2, total - total // 2

    def anchors(self, i: int, length: int) -> slice:
        """The positions whose masks its outputs take: under its middle, or its end if causal."""
        middle = (self.span(i) - 1) // 2 - self.margins(i, length)[0]
        first = 0 if self.padding == "CAUSAL" else middle
        return slice(
            first, first + (self.places(i, length) - 1) * self.strides[i] + 1, self.strides[i]
        )

    def taps_inside(self, i: int, length: int) -> np.ndarray:
        """At each of those places, how many of its entries are not padding."""
        starts = np.arange(self.places(i, length)) * self.strides[i] - self.margins(i, length)[0]
        read = np.add.outer(starts, self.taps(i))
        return ((read >= 0) & (read < length)).sum(1)


class Op(Node):
    """One step from (K, T) to (K', T')."""


Program = tuple[Op, ...]


class Affine(Op):
    """K' = w_var A(K) + b_var and T' = w_var A(T) + ntk_gain A(K) + ntk_bias.

    A is the mean over the window along matching offsets, or the identity if there is no window.
    """

    _children = ("w_var", "b_var", "ntk_gain", "ntk_bias")
    w_var: ArrayLike
    b_var: ArrayLike
    ntk_gain: ArrayLike
    ntk_bias: ArrayLike
    window: Window | None

    def __init__(
        self,
        w_var: ArrayLike,
        b_var: ArrayLike,
        ntk_gain: ArrayLike,
        ntk_bias: ArrayLike,
        window: Window | None = None,
    ) -> None:
        self._set(w_var=w_var, b_var=b_var, ntk_gain=ntk_gain, ntk_bias=ntk_bias, window=window)


class Weights(Affine):
    """An `Affine` that holds the square roots of its coefficients, whose squares might overflow.

    Layers lower to these. `units.py` squares them, in units in which they fit.
    """

    def squared(self) -> Affine:
        w, b, gain, bias = self.w_var, self.b_var, self.ntk_gain, self.ntk_bias
        return Affine(w * w, b * b, gain * gain, bias * bias, self.window)  # type: ignore[operator]


def scaling(factor: ArrayLike) -> Weights:
    """The operation that multiplies the outputs by `factor`, and so K and T by its square."""
    return Weights(factor, 0.0, 0.0, 0.0)


class ABRelu(Op):
    """The activation a min(x, 0) + b max(x, 0)."""

    _children = ("a", "b")
    a: ArrayLike
    b: ArrayLike

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self._set(a=a, b=b)


class Erf(Op):
    """The activation a erf(b x) + c."""

    _children = ("a", "b", "c")
    a: ArrayLike
    b: ArrayLike
    c: ArrayLike

    def __init__(self, a: ArrayLike, b: ArrayLike, c: ArrayLike) -> None:
        self._set(a=a, b=b, c=c)


class Compiled(NamedTuple):
    """A formula of the C++, with what a layer's static fields add to it."""

    name: str
    degree: int = 0
    columns: int = 0
    """How many values it keeps for each example, beyond those that its struct declares."""
    data: bytes = b""
    """A table that it reads, in float32. Outside the table's range its results are NaN."""


class Formula(Protocol):
    """An activation f that brings its own kernel. A pytree whose leaves are its parameters.

    The public layers implement it, so its members have an underscore.
    """

    @property
    def _power(self) -> int | None:
        """If there is one, the n with which scaling the input's kernel by s scales K' by s^n."""

    @property
    def _compiled(self) -> Compiled | str:
        """Its form in the C++, or the end of a sentence on why it has none."""

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        """E[f(u) f(v)] and E[f'(u) f'(v)], shaped like `pair.cov`."""


class Pointwise(Op):
    """Any other activation: K' = E[f(u) f(v)] and T' = T E[f'(u) f'(v)].

    K and T are multiplied by `gain` first.
    """

    _children = ("rule", "gain")
    rule: Formula
    gain: ArrayLike

    def __init__(self, rule: Formula, gain: ArrayLike = 1.0) -> None:
        self._set(rule=rule, gain=gain)


class AvgPool(Op):
    """The mean over a window, taken for each of the two examples independently."""

    window: Window
    normalize_edges: bool

    def __init__(self, window: Window, normalize_edges: bool = False) -> None:
        self._set(window=window, normalize_edges=normalize_edges)


class GlobalAvgPool(Op):
    """The mean over all pairs of positions."""

    skips_hidden: bool
    """Whether `masking.py` is to make it the mean over the visible ones."""

    def __init__(self, skips_hidden: bool = True) -> None:
        self._set(skips_hidden=skips_hidden)


class Flatten(Op):
    """The mean over pairs of equal positions."""


class Normalize(Op):
    """K' = s1 s2 K and T' = s1 s2 T, with s = gain / sqrt(q + floor^2), or 0 if that root is.

    q is the variance at the position, or its mean `over_positions`.
    """

    _children = ("floor", "gain")
    floor: ArrayLike
    gain: ArrayLike
    over_positions: bool

    def __init__(self, floor: ArrayLike, over_positions: bool, gain: ArrayLike = 1.0) -> None:
        self._set(floor=floor, gain=gain, over_positions=over_positions)


class Mask(Op):
    """K' = s1 s2 K and T' = s1 s2 T, with an s >= 0 that is given for each example and position.

    The last channels of the input hold these factors, and are no part of its kernel. `channel`
    counts among those. An image that has shrunk to P positions reads the first P, row by row.
    """

    channel: int

    def __init__(self, channel: int) -> None:
        self._set(channel=channel)


class Dropout(Op):
    """Divides the variances by `rate`, and K and T too where an output meets itself.

    That is at equal positions of the pairs (i, i), if `one_set` is 1, and nowhere if it is 0.
    """

    _children = ("rate", "one_set")
    rate: ArrayLike
    one_set: ArrayLike

    def __init__(self, rate: ArrayLike, one_set: ArrayLike = 1.0) -> None:
        self._set(rate=rate, one_set=one_set)


class Sum(Op):
    """The sum of the kernels of independent branches that all start from the same input."""

    _children = ("branches",)
    branches: tuple[Program, ...]

    def __init__(self, branches: tuple[Program, ...]) -> None:
        self._set(branches=branches)


class Readout(Op):
    """Leaves K and T as they are, and gives what `tail` makes of them as a further result.

    It stands in no sum and in no other readout. Its tail leaves no spatial axes.
    """

    _children = ("tail",)
    tail: Program

    def __init__(self, tail: Program) -> None:
        self._set(tail=tail)


class Loop(Op):
    """`body`, which keeps the spatial shape, applied `count` times.

    Every coefficient inside has one leading axis for each loop around it, the outermost first.
    """

    _children = ("body",)
    body: Program
    count: int

    def __init__(self, body: Program, count: int) -> None:
        self._set(body=body, count=count)
