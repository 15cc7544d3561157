"""The basic layers with weights: Dense and Conv.

With w = W_std, b = b_std, fan-in N, and A the identity (Dense) or the mean over the window along
matching offsets (Conv), the NNGP K and the NTK T become

    K' = w^2 A(K) + b^2
    T' = w^2 A(T) + K'                            "ntk" parameterization
    T' = w^2 A(T) + (N / s[0]) A(K) + 1           "standard"; without the 1 if there is no bias
    T' = w^2 A(T)                                 in either, if the layer is not trainable

See Jacot et al. (arXiv:1806.07572), Novak et al. (arXiv:1810.05148) for convolutions, and
Sohl-Dickstein et al. (arXiv:2001.07301) for "standard".
"""

import math
import string
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core import arguments
from ntkbatch._core.covariance import with_size
from ntkbatch._core.spelling import suggestion
from ntkbatch._core.types import Scalar, Shape
from ntkbatch._network import windows
from ntkbatch._network.layer import Params
from ntkbatch._network.requirements import Requirements
from ntkbatch._network.rule import log_variance
from ntkbatch._network.state import Changes, Draw, KernelState, Scaled
from ntkbatch._network.unary import Unary
from ntkbatch._program import ops

_PARAMETERIZATIONS = ("ntk", "standard")


class Affine(Unary):
    """x -> W x + b, with independent Gaussian weights and biases."""

    _children = ("W_std", "b_std")
    W_std: Scalar
    b_std: Scalar | None
    parameterization: str
    s: tuple[int, ...]
    trainable: bool = True

    def _set_scales(
        self,
        W_std: Scalar,
        b_std: Scalar | None,
        parameterization: str,
        s: Sequence[int],
        trainable: bool,
    ) -> None:
        name = str(parameterization).lower()
        if name not in _PARAMETERIZATIONS:
            hint = suggestion(name, _PARAMETERIZATIONS)
            raise ValueError(f"{parameterization!r} is not a parameterization. {hint}")
        s = arguments.sizes("s", s)
        if len(s) != 2:
            raise ValueError(f"`s` must be a pair, for the input and output widths, but is {s}.")
        self._set(
            W_std=arguments.scalar("W_std", W_std),
            b_std=None if b_std is None else arguments.scalar("b_std", b_std),
            parameterization=name,
            s=s,
        )
        if not arguments.flag("trainable", trainable):
            self._set(trainable=False)

    def _fan_in(self, shape: Shape) -> int:
        raise NotImplementedError

    def _param_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        raise NotImplementedError

    def _product(self, W: Array, x: Array) -> Array:
        raise NotImplementedError

    def _window(self) -> ops.Window | None:
        return None

    def _width(self, declared: int) -> int:
        return declared * self.s[1] if self.parameterization == "standard" else declared

    def _params(self, rng: Array, shape: Shape) -> Params:
        (W_key, b_key), (W_shape, b_shape) = jax.random.split(rng), self._param_shapes(shape)
        W = jax.random.normal(W_key, W_shape)
        standard = self.parameterization == "standard"
        if standard:
            W *= self.W_std / math.sqrt(self._fan_in(shape) / self.s[0])
        if self.b_std is None:
            return W, None
        b = jax.random.normal(b_key, b_shape)
        return W, b * self.b_std if standard else b

    def _forward(self, params: Params, x: Array) -> Array:
        W, b = params if self.trainable else lax.stop_gradient(params)
        assert W is not None
        standard = self.parameterization == "standard"
        if b is not None and self.b_std is None and not standard:
            raise ValueError(
                f"{self!r} got params with a bias, but has no `b_std` to scale it by. Give it "
                "one, or pass None for the bias."
            )
        dtype = jnp.result_type(W, x)
        scale = self.s[0] ** -0.5 if standard else self.W_std / math.sqrt(self._fan_in(x.shape))
        # The weights take the scale, so that a GPU cannot fold it into the convolution call.
        W = scale * jnp.asarray(W, dtype)
        y = self._product(W, x.astype(W.dtype))
        if b is None:
            return y
        return y + (b if standard or self.b_std is None else self.b_std * b)

    def _describe(self, k: KernelState, who: str) -> Changes:
        return {"is_gaussian": True, "origin": who, "weights": frozenset([Draw(who)])}

    def _roots(self, k: KernelState) -> ops.Weights:
        w, b = self.W_std, 0.0 if self.b_std is None else self.b_std
        if not self.trainable:
            return ops.Weights(w, b, 0.0, 0.0, self._window())
        if self.parameterization == "ntk":
            return ops.Weights(w, b, w, b, self._window())
        gain = math.sqrt(self._fan_in(k.shape1) / self.s[0])
        return ops.Weights(w, b, gain, float(self.b_std is not None), self._window())

    def _lower(self, k: KernelState) -> ops.Op | str:
        return self._roots(k)

    def _rule(self, k: KernelState) -> KernelState:
        c = k.coefficients or self._roots(k).squared()
        mean = self._mean(k)
        return mean.replace(
            nngp=c.w_var * mean.nngp + c.b_var,
            cov1=c.w_var * mean.cov1 + c.b_var,
            cov2=None if k.cov2 is None else c.w_var * mean.cov2 + c.b_var,
            ntk=None if k.ntk is None else c.w_var * mean.ntk + c.ntk_gain * mean.nngp + c.ntk_bias,
        )

    def _gains(self) -> Iterator[float]:
        yield from (log_variance(self.b_std), -log_variance(self.b_std), log_variance(self.W_std))

    def _rescaled(self, item: Scaled, place: str) -> Scaled:
        self._kernel(item.k.dry(), place)  # Says what is wrong with the input, if anything is.
        op, value = item.through(self._roots(item.k))
        output = self._kernel(item.k.replace(coefficients=op), place)
        return item.holding(output.replace(coefficients=None), value)

    def _mean(self, k: KernelState) -> KernelState:
        """A, applied to every matrix."""
        return k


class Dense(Affine):
    """A fully connected layer on the channel axis.

    Args:
        out_dim: Output width of the finite network. Only "standard" kernels depend on widths.
        W_std: Standard deviation of the weights, before the division by sqrt(fan-in).
        b_std: Standard deviation of the biases, or None for no biases.
        batch_axis: The axis that counts examples.
        channel_axis: The axis that the weights act on.
        parameterization: "ntk" or "standard".
        s: Under "standard", how many times wider than declared the input and the output are.
        trainable: If False, the weights and biases are left out of the NTK, and `apply_fn` gives
            them no gradient.

    Returns:
        A layer whose params are `(W, b)`, with None for `b` if `b_std` is.

    Example:
        >>> print(stax.Dense(512, W_std=2.0, b_std=1.0).kernel_fn(np.ones((1, 3)), None, "nngp"))
        [[5.]]
    """

    out_dim: int
    batch_axis: int
    channel_axis: int

    def __init__(
        self,
        out_dim: int,
        W_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        batch_axis: int = 0,
        channel_axis: int = -1,
        parameterization: str = "ntk",
        s: tuple[int, int] = (1, 1),
        *,
        trainable: bool = True,
    ) -> None:
        self._set_scales(W_std, b_std, parameterization, s, trainable)
        self._set(
            out_dim=arguments.positive("out_dim", out_dim),
            batch_axis=arguments.integer("batch_axis", batch_axis),
            channel_axis=arguments.integer("channel_axis", channel_axis),
        )

    def _requirements(self) -> Requirements:
        return Requirements(self.batch_axis, self.channel_axis)

    def _shape(self, shape: Shape, who: str) -> Shape:
        return with_size(shape, self.channel_axis, self._width(self.out_dim))

    def _fan_in(self, shape: Shape) -> int:
        return shape[self.channel_axis]

    def _param_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        return (self._fan_in(shape), self._width(self.out_dim)), self._shape((1,) * len(shape), "")

    def _mask(self, mask: Array, shape: Shape) -> Array:
        return mask.all(self.channel_axis, keepdims=True)

    def _product(self, W: Array, x: Array) -> Array:
        return jnp.moveaxis(jnp.tensordot(x, W, (self.channel_axis, 0)), -1, self.channel_axis)


class Conv(Affine):
    """A convolution over any number of spatial axes.

    Args:
        out_chan: Output channels of the finite network.
        filter_shape: The filter's size along each spatial axis, in the order of the weights' axes.
        strides: The step along each, in the same order. None means 1.
        padding: "VALID", "SAME" (zeros), "CIRCULAR", or "CAUSAL": zeros before the start alone, so
            that an output reads no later position.
        W_std: Standard deviation of the weights, before the division by sqrt(fan-in).
        b_std: Standard deviation of the biases, or None for no biases.
        dimension_numbers: Layouts of the input, weights and output. The default is
            ("NHWC", "HWIO", "NHWC") or its like in other dimensions.
        parameterization: "ntk" or "standard".
        s: Under "standard", how many times wider than declared the input and the output are.
        dilation: How far apart the filter's entries are along each axis. None means 1.
        trainable: If False, the weights and biases are left out of the NTK, and `apply_fn` gives
            them no gradient.

    Returns:
        A layer whose params are `(W, b)`, with None for `b` if `b_std` is.

    Example:
        >>> stax.Conv(16, (3, 3), (2, 2), "SAME").init_fn(jax.random.key(0), (-1, 8, 8, 3))[0]
        (-1, 4, 4, 16)
    """

    out_chan: int
    filter_shape: Shape
    strides: Shape | None
    padding: str
    dimension_numbers: tuple[str, str, str] | None
    dilation: Shape | None = None

    def __init__(
        self,
        out_chan: int,
        filter_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: str | windows.Padding = "VALID",
        W_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        dimension_numbers: tuple[str, str, str] | None = None,
        parameterization: str = "ntk",
        s: tuple[int, int] = (1, 1),
        *,
        dilation: Sequence[int] | None = None,
        trainable: bool = True,
    ) -> None:
        self._set_scales(W_std, b_std, parameterization, s, trainable)
        self._set(
            out_chan=arguments.positive("out_chan", out_chan),
            **windows.window_arguments(
                "filter_shape", filter_shape, strides, padding, may_be_causal=True
            ),
        )
        if dilation := windows.steps("dilation", dilation, "filter_shape", self.filter_shape):
            self._set(dilation=dilation)
        self._set(dimension_numbers=_checked_layouts(dimension_numbers, len(self.filter_shape)))
        self._check_window()

    def _check_window(self) -> None:
        """Raises if a subclass has no rule for this window."""

    def _layouts(self) -> tuple[str, str, str]:
        if self.dimension_numbers is not None:
            return self.dimension_numbers
        spatial = string.ascii_lowercase[: len(self.filter_shape)]
        return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"

    def _spatial_letters(self) -> tuple[list[str], ...]:
        return tuple([c for c in layout if c not in "NCIO"] for layout in self._layouts())

    def _strides(self) -> Shape:
        return self.strides or (1,) * len(self.filter_shape)

    def _window(self) -> ops.Window:
        source, weights, _ = self._spatial_letters()
        order = [weights.index(letter) for letter in source]
        shape, strides = (tuple(v[i] for i in order) for v in (self.filter_shape, self._strides()))
        dilation = self.dilation and tuple(self.dilation[i] for i in order)
        return ops.Window(shape, strides, self.padding, dilation)

    def _requirements(self) -> Requirements:
        source, _, target = self._layouts()
        channels = -1 if source[-1] == "C" else source.index("C")
        return Requirements(source.index("N"), channels, keeps_axes=source == target)

    def _shape(self, shape: Shape, who: str) -> Shape:
        source, _, target = self._layouts()
        others = (source.index("N"), source.index("C") if source[-1] != "C" else len(shape) - 1)
        spatial = tuple(size for axis, size in enumerate(shape) if axis not in others)
        sizes = dict(zip(self._spatial_letters()[0], self._places(spatial, who), strict=True))
        sizes |= {"N": shape[others[0]], "C": self._width(self.out_chan)}
        return tuple(sizes[letter] for letter in target)

    def _places(self, spatial: Shape, who: str) -> Shape:
        return windows.output_sizes(self._window(), spatial, who)

    def _source_axes(self) -> list[int]:
        return [self._layouts()[0].index(letter) for letter in self._spatial_letters()[0]]

    def _mask(self, mask: Array, shape: Shape) -> Array:
        source, _, target = self._layouts()
        mask = self._slide_mask(mask.all(source.index("C"), keepdims=True))
        return mask.transpose([source.index(letter) for letter in target])

    def _slide_mask(self, mask: Array) -> Array:
        return windows.centres(mask, self._window(), self._source_axes())

    def _fan_in(self, shape: Shape) -> int:
        return shape[self._layouts()[0].index("C")] * math.prod(self.filter_shape)

    def _param_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        source, weights, target = self._layouts()
        sizes = dict(zip(self._spatial_letters()[1], self.filter_shape, strict=True))
        sizes |= {"I": shape[source.index("C")], "O": self._width(self.out_chan)}
        return tuple(sizes[c] for c in weights), tuple(
            sizes["O"] if c == "C" else 1 for c in target
        )

    def _product(self, W: Array, x: Array) -> Array:
        x, padding = self._padded(x)
        return lax.conv_general_dilated(
            x, W, self._strides(), padding, None, self.dilation, self._layouts()
        )

    def _padded(self, x: Array) -> tuple[Array, str]:
        """`x` with the padding that `lax` has no name for, and the padding that is left to do."""
        if self.padding in ("VALID", "SAME"):
            return x, self.padding
        for i, axis in enumerate(self._source_axes()):
            x = windows.pad(x, self._window(), i, [axis])
        return x, "VALID"

    def _describe(self, k: KernelState, who: str) -> Changes:
        target = self._layouts()[2]
        axes = {"batch_axis": target.index("N"), "channel_axis": target.index("C")}
        return super()._describe(k, who) | axes

    def _lower(self, k: KernelState) -> ops.Op | str:
        source, _, target = self._spatial_letters()
        return super()._lower(k) if source == target else "reorders the spatial axes"

    def _mean(self, k: KernelState) -> KernelState:
        """A(K)[p, p'] = mean over offsets d of K[stride p + d, stride p' + d], axis by axis."""
        source, _, target = self._spatial_letters()
        group = 1 if k.diagonal_spatial else 2

        def mean(matrix: Array) -> Array:
            lead = matrix.ndim - group * len(source)
            for i in range(len(source)):
                first = lead + group * i
                matrix = self._slide(matrix, i, range(first, first + group))
            return matrix

        k = k.map(mean)
        return k if source == target else k.transpose([source.index(c) for c in target])

    def _slide(self, matrix: Array, i: int, axes: range) -> Array:
        window = self._window()
        return windows.window_sum(matrix, window, i, axes) / window.shape[i]


def _checked_layouts(layouts: object, count: int) -> tuple[str, ...] | None:
    if layouts is None:
        return None
    if isinstance(layouts, list | tuple) and [type(x) for x in layouts] == [str] * 3:
        spatial = set(layouts[0]) - set("NCIO")
        wanted = [sorted([*spatial, *others]) for others in ("NC", "IO", "NC")]
        if len(spatial) == count and [sorted(layout) for layout in layouts] == wanted:
            return tuple(layouts)
    raise ValueError(
        "`dimension_numbers` must be three layouts such as ('NHWC', 'HWIO', 'NHWC'), which share "
        f"a letter for each of the filter's {count} axes, but is {layouts!r}."
    )
