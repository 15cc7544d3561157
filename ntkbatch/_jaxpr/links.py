"""The axes along which a JAX primitive works slice by slice.

A link maps an axis of the result to one axis of each operand, or to None for an operand that every
slice reads whole. Slice i of the result then depends on slice i of the linked operands alone.
"""

import math
from collections.abc import Callable, Sequence

from ntkbatch._core.types import Shape
from ntkbatch._jaxpr.equations import Params

Links = dict[int, tuple[int | None, ...]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc
    exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg nextafter not ntkbatch_at_run_time or polygamma pow
    pvary real reduce_precision rem round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset(
    {"argmax", "argmin", *(f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum"))}
)
CUMULATIVE = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
MIXING = REDUCTIONS | CUMULATIVE | {"dot_general", "sort"}
"""Primitives that combine the entries along some axes."""
REARRANGING = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"})
_WINDOWS = frozenset(
    {"select_and_gather_add", *(f"reduce_window_{op}" for op in ("max", "min", "sum"))}
)


def links(name: str, params: Params, shapes: Sequence[Shape], result: Shape, count: int) -> Links:
    """The links of one operation, or none if it is unknown.

    `count` is the number of examples. An axis may hold several consecutive entries for each.
    """
    every = range(len(result))
    if name in ELEMENTWISE:
        return {a: tuple(a if s and s[a] == result[a] else None for s in shapes) for a in every}
    if name == "reshape":
        return {} if params["dimensions"] else _reshape(shapes[0], result, count)
    if name in _RULES:
        return _RULES[name](params, shapes, result)
    touched = _touched(name, params, shapes, result)
    if touched is None:
        return {}
    return {a: tuple(a if s else None for s in shapes) for a in every if a not in touched}


def mixed_axes(name: str, params: Params) -> Sequence[int]:
    """The axes of its first operand along which a primitive of `MIXING` combines entries."""
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name in REDUCTIONS:
        return params["axes"]
    return [params["dimension" if name == "sort" else "axis"]]


def _touched(name: str, params: Params, shapes: Sequence[Shape], result: Shape) -> set[int] | None:
    """For an operation that keeps its axes in place, those along which it moves entries."""
    if name in CUMULATIVE or name == "split":
        return {params["axis"]}
    if name in ("concatenate", "iota", "sort"):
        return {params["dimension"]}
    if name == "rev":
        return set(params["dimensions"])
    if name == "top_k":
        return {params.get("axis", -1) % len(result)}
    if name == "fft":
        return set(range(len(result) - len(params["fft_lengths"]), len(result)))
    if name == "pad":
        return {axis for axis, config in enumerate(params["padding_config"]) if any(config)}
    if name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        return {a for a, size in enumerate(result) if any(s and s[a] != size for s in shapes)}
    if name in _WINDOWS:
        keys = "window_dimensions", "window_strides", "base_dilation"
        return {
            axis
            for axis, padding in enumerate(params["padding"])
            if any(padding) or any(params[key][axis] != 1 for key in keys)
        }
    return None


def _reshape(shape: Shape, result: Shape, count: int) -> Links:
    def starts(sizes: Shape) -> dict[int, int]:
        return {math.prod(sizes[:a]): a for a, size in enumerate(sizes) if size % count == 0}

    before = starts(shape)
    return {axis: (before[start],) for start, axis in starts(result).items() if start in before}


def _broadcast(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
    source = {
        axis: own
        for own, axis in enumerate(params["broadcast_dimensions"])
        if shapes[0][own] == result[axis]
    }
    return {axis: (source.get(axis),) for axis in range(len(result))}


def _dropping(key: str) -> Callable[..., Links]:
    def rule(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
        dropped = params[key] if key != "axis" else (params[key],)
        return dict(enumerate((axis,) for axis in others(len(shapes[0]), dropped)))

    return rule


def _stack(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
    kept = others(len(result), (params["axis"],))
    return {axis: (own,) * len(shapes) for own, axis in enumerate(kept)}


def _dot(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
    summed, batch = params["dimension_numbers"]
    left, right = (others(len(shapes[i]), (*summed[i], *batch[i])) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return dict(enumerate(pairs))


def _convolution(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
    inputs, _, outputs = params["dimension_numbers"]
    return {outputs[0]: (inputs[0], None)} if params["batch_group_count"] == 1 else {}


def _gather(params: Params, shapes: Sequence[Shape], result: Shape) -> Links:
    numbers, table = params["dimension_numbers"], shapes[0]
    partner = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    linked: Links = {
        axis: (partner.get(own), own)
        for own, axis in enumerate(others(len(result), numbers.offset_dims))
    }
    sliced = others(len(table), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    for own, axis in zip(sliced, numbers.offset_dims, strict=True):
        if result[axis] == table[own]:
            linked[axis] = own, None
    return linked


def others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


_RULES: dict[str, Callable[..., Links]] = {
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "gather": _gather,
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": lambda params, *_: dict(enumerate((a,) for a in params["permutation"])),
    "unstack": _dropping("axis"),
    **dict.fromkeys(REDUCTIONS, _dropping("axes")),
}
