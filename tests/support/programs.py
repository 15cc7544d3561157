"""Programs of fused operations, and their kernels straight from the definitions, in NumPy."""

import itertools

import numpy as np

from ntkbatch import stax
from ntkbatch._program import ops

RELU = ops.ABRelu(0.0, 1.0)
GELU = ops.Pointwise(stax.Gelu())
GLOBAL = ops.GlobalAvgPool()
FLATTEN = ops.Flatten()


def dense(w=1.4, b=0.2):
    return ops.Affine(w**2, b**2, w**2, b**2)


def standard(layer, ntk_gain=3.0, ntk_bias=1.0):
    """`layer` in the standard parameterization, where T grows whatever the variances are."""
    return layer._replace(ntk_gain=ntk_gain, ntk_bias=ntk_bias)


def conv(shape=(3, 3), padding="SAME", strides=None, w=1.4, b=0.2):
    window = ops.Window(shape, strides or (1,) * len(shape), padding)
    return ops.Affine(w**2, b**2, w**2, b**2, window)


def pool(shape=(2, 2), strides=None, padding="VALID", normalize_edges=False):
    return ops.AvgPool(ops.Window(shape, strides or shape, padding), normalize_edges)


def residual(*branch, shortcut=()):
    return ops.Sum((branch, shortcut))


def _taps(window, axis, n):
    """(taps, outputs, inputs): 1 where that tap of that output reads that input."""
    size, stride = window.shape[axis], window.strides[axis]
    outputs = (n - size if window.padding == "VALID" else n - 1) // stride + 1
    before = max((outputs - 1) * stride + size - n, 0) // 2
    read = np.arange(size)[:, None] + np.arange(outputs) * stride - before
    return (read % n if window.padding == "CIRCULAR" else read)[..., None] == np.arange(n)


def _maps(window, spatial):
    """The matrix over flattened positions for each tap of the window, and the new shape."""
    axes = [_taps(window, axis, n).astype(float) for axis, n in enumerate(spatial)]
    maps = [np.kron(*taps) if len(taps) == 2 else taps[0] for taps in itertools.product(*axes)]
    return maps, tuple(taps.shape[1] for taps in axes)


def _run(program, k, t, spatial):
    """K and T are (examples, examples, positions, positions)."""
    for op in program:
        if isinstance(op, ops.Affine):
            if op.window:
                maps, spatial = _maps(op.window, spatial)
                k, t = (sum(m @ a @ m.T for m in maps) / len(maps) for a in (k, t))
            k, t = op.w_var * k + op.b_var, op.w_var * t + op.ntk_gain * k + op.ntk_bias
        elif isinstance(op, ops.AvgPool):
            maps, spatial = _maps(op.window, spatial)
            m = sum(maps)
            m /= m.sum(1, keepdims=True) if op.normalize_edges else len(maps)
            k, t = m @ k @ m.T, m @ t @ m.T
        elif isinstance(op, ops.GlobalAvgPool):
            k, t, spatial = k.mean((2, 3), keepdims=True), t.mean((2, 3), keepdims=True), ()
        elif isinstance(op, ops.Flatten):
            k, t = (np.einsum("ijpp->ij", a)[..., None, None] / a.shape[2] for a in (k, t))
        elif isinstance(op, ops.Sum):
            ks, ts, shapes = zip(*(_run(b, k, t, spatial) for b in op.branches), strict=True)
            k, t, spatial = sum(ks), sum(ts), shapes[0]
        else:
            k, slope = _activate(op, k)
            t = t * slope
    return k, t, spatial


def _activate(op, k):
    q = np.einsum("iipp->ip", k)
    q1, q2 = q[:, None, :, None], q[None, :, None, :]
    if isinstance(op, ops.Erf):
        gain = 2 * op.b**2
        n = (1 + gain * q1) * (1 + gain * q2)
        scale = 2 * op.a**2 / np.pi
        value = scale * np.arcsin(gain * k / np.sqrt(n)) + op.c**2
        return value, scale * gain / np.sqrt(n - (gain * k) ** 2)
    if isinstance(op, ops.Pointwise):
        assert isinstance(op.rule, stax.Gelu)
        value, slope = _gelu(op.gain * k, op.gain * q1, op.gain * q2)
        return value, op.gain * slope
    # Where the sine is all rounding error, the angle is 0 or pi.
    square = q1 * q2 - k * k
    sine = np.sqrt(np.where(square > 1e-14 * q1 * q2, square, 0))
    bend = (op.a - op.b) ** 2 / (2 * np.pi)
    slope = (op.a**2 + op.b**2) / 2 - bend * np.where(q1 * q2 > 0, np.arctan2(sine, k), np.pi / 2)
    return bend * sine + slope * k, slope


def _gelu(k, q1, q2):
    """Tsuchida et al. (2021), and its derivative in K."""
    n, square = (1 + q1) * (1 + q2), q1 * q2 - k * k
    d = 1 + q1 + q2 + np.where(square > 1e-14 * q1 * q2, square, 0)
    both_positive = 0.25 + np.arctan2(k, np.sqrt(d)) / (2 * np.pi)
    value = k * both_positive + (k * k + q1 * q2 * d) / (2 * np.pi * n * np.sqrt(d))
    return value, both_positive + k / np.sqrt(d) * ((2 + q1 + q2) / n + 1 / d) / (2 * np.pi)


def kernels(program, x1, x2=None):
    """The NNGP and the NTK in float64."""
    x = np.asarray(x1 if x2 is None else np.concatenate([x1, x2]), float)
    flat = x.reshape(len(x), -1, x.shape[-1])
    k = flat[:, None] @ flat[None].swapaxes(2, 3) / x.shape[-1]
    k, t, _ = _run(program, k, np.zeros_like(k), x.shape[1:-1])
    block = np.s_[: len(x1), 0 if x2 is None else len(x1) :, 0, 0]
    return k[block], t[block]


_ERF = ops.Erf(1.1, 0.7, 0.3)
_LEAKY = ops.ABRelu(0.2, 1.0)
_STRIDED = residual(
    *(RELU, conv(strides=(2, 2)), RELU, conv()), shortcut=(conv((1, 1), strides=(2, 2)),)
)
_NESTED = residual(RELU, dense(), residual(_ERF, dense()), shortcut=(dense(0.5),))

# name: (program, shape of an example)
PROGRAMS = {
    "dense": ((*[dense(), RELU] * 3, dense()), (150,)),
    "dense_mixed": ((dense(), _LEAKY, dense(), _NESTED, ops.ABRelu(-1.0, 1.0), dense()), (3,)),
    "standard": ((ops.Affine(1.7, 0.1, 12.0, 1.0), RELU, ops.Affine(0.6, 0.0, 4.0, 0.0)), (5,)),
    "flatten_first": ((dense(), FLATTEN, dense(), _ERF, dense()), (3, 2, 2)),
    "dense_gelu": ((dense(), GELU, dense(), GELU._replace(gain=0.3), dense(), RELU), (7,)),
    "pooled_gelu": (
        (conv(), GELU, pool(), conv((2, 1)), GELU._replace(gain=3.0), conv(), RELU, GLOBAL),
        (4, 4, 2),
    ),
    "flat": ((*[conv(), RELU] * 3, FLATTEN, dense(), RELU, dense()), (5, 4, 3)),
    "flat_mixed": (
        (conv((2, 3), "CIRCULAR", (2, 1)), _ERF, conv((2, 2), "VALID"), _LEAKY, conv(), FLATTEN),
        (5, 4, 2),
    ),
    "pooled": ((*[conv(), RELU] * 3, GLOBAL, dense()), (5, 4, 3)),
    "pooled_mixed": (
        (conv((4, 2)), _LEAKY, conv(), _ERF, conv((2, 2), "VALID", (2, 1)), GLOBAL, _NESTED),
        (5, 4, 1),
    ),
    "circular": (
        (conv((3, 5), "CIRCULAR"), RELU, conv((3, 1), "CIRCULAR", (2, 2)), RELU, GLOBAL),
        (6, 4, 2),
    ),
    "circular_myrtle": (
        (*[conv(padding="CIRCULAR"), RELU, pool()] * 2, FLATTEN, dense()),
        (4, 6, 1),
    ),
    "myrtle": (
        (conv(), RELU, conv(), RELU, pool(), conv(), RELU, pool(), FLATTEN, dense()),
        (4, 8, 2),
    ),
    "pools": (
        (
            *(conv(), pool((3, 2), (2, 1), "SAME", True), RELU, conv(strides=(1, 2)), _ERF),
            *(pool((2, 3), (1, 1), "SAME"), dense(), RELU, FLATTEN),
        ),
        (5, 5, 2),
    ),
    "residual": (
        (conv(), residual(RELU, conv(), residual(RELU, conv((1, 3)))), _STRIDED, RELU, GLOBAL),
        (5, 6, 2),
    ),
    "sequence": ((conv((3,)), RELU, pool((3,), (2,)), conv((5,)), RELU, GLOBAL), (11, 70)),
}

# For tests of small angles: from a Conv and a Dense to a program, and (W_std, b_std).
NETWORKS = {
    "dense": lambda c, d: (FLATTEN, *[d, RELU] * 20, d),
    "flat": lambda c, d: (*[c, RELU] * 12, FLATTEN, d),
    "pooled": lambda c, d: (*[c, RELU] * 8, GLOBAL, d),
    "myrtle": lambda c, d: (*[c, RELU] * 2, pool(), *[c, RELU] * 2, GLOBAL, d),
    "residual": lambda c, d: (c, *[residual(RELU, c)] * 4, RELU, FLATTEN, d),
    "flat_tail": lambda c, d: (*[c, RELU] * 3, FLATTEN, *[d, RELU] * 3, d),
    "pooled_tail": lambda c, d: (*[c, RELU] * 3, GLOBAL, *[d, RELU] * 3, d),
}
SCALES = [(0.3, 0.5), (0.7, 3.0), (1.0, 0.3), (1.4, 1.0), (1.4, 0.05), (1.4, 0.0)]


def strokes(n):
    """Images like handwriting: few grey levels, and a blank margin that they all share."""
    levels = np.random.default_rng(0).integers(-8, 17, (n, 6, 6, 1)).clip(0) / 16
    levels[:, :, :3] = 0
    return levels.astype(np.float32)
