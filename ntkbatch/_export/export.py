"""`export`: a function as a file, for sets of examples of any size."""

import functools
import importlib
import inspect
import os
import pathlib
from collections.abc import Callable, Sequence

import jax

from ntkbatch._core import arrays, compat, symbolic
from ntkbatch._core.kernel import Kernel
from ntkbatch._core.spelling import suggestion
from ntkbatch._export import saved_model
from ntkbatch._runtime import files

FORMAT = "ntkbatch_format_1"
"""The name of the exported function. It changes if the arguments' or results' layout ever does."""

# For each format, the extra that it needs, and a module that shows it is there.
_NEEDS = {"jax": ("export", "flatbuffers"), "tensorflow": ("tensorflow", "tensorflow")}


def export(
    function: Callable[..., object],
    path: str | os.PathLike[str],
    /,
    *examples: object,
    format: str = "jax",
    platforms: Sequence[str] | None = None,
    **keywords: object,
) -> "jax.export.Exported":
    """Writes `function(*examples, **keywords)` as a program for any numbers of examples.

    A process without ntkbatch loads it with `jax.export.deserialize`, or `tf.saved_model.load`. It
    takes the sets of examples, and returns an array, or a dict in place of a namedtuple or Kernel.

    Args:
        function: A kernel function, batched or not; a posterior's `mean`; or any JAX function.
        path: The file to write, or the SavedModel's directory. It appears only when complete.
        *examples: For each set, an array or `jax.ShapeDtypeStruct`, or a tree of them. Only shapes
            and dtypes are read, and the first axis is left open. If some shape is symbolic already,
            all are taken as given. None is passed on, and is no argument of the program.
        format: "jax", or "tensorflow" for a SavedModel.
        platforms: Where it will run, of "cpu", "cuda", "rocm" and "tpu". By default, as here.
            "gpu" stands for this machine's kind of GPU, and for both kinds if it has none.
        **keywords: Other arguments, such as `get`. The program holds them as constants.

    Returns:
        The program that was written, a `jax.export.Exported`. Its `call` runs it.

    Example:
        >>> kernel_fn = stax.serial(stax.Dense(8), stax.Relu(), stax.Dense(1)).kernel_fn
        >>> x = np.ones((2, 3))
        >>> program = nb.export(kernel_fn, "ntk.jax", x, x, get="ntk")
        >>> program.call(jnp.ones((5, 3)), jnp.ones((7, 3))).shape
        (5, 7)
    """
    if not callable(function):
        raise TypeError(
            f"`export` needs a function, not {type(function).__name__}. Pass a `kernel_fn`, or a "
            "posterior's `mean`."
        )
    _require_writer(format)
    target = files.checked(path, saved_model.MARKER if format == "tensorflow" else None)
    given = [(i, x) for i, x in enumerate(examples) if x is not None]
    if not given:
        raise TypeError("`export` needs examples, for their shapes: `export(f, path, x1, x2)`.")
    every_name = _names(function, len(examples))
    names = [every_name[i] for i, _ in given]
    specs = _specs([x for _, x in given], names, _takes_one_input(function))

    def program(*sets: object) -> object:
        rest = iter(sets)
        return _plain(function(*(x if x is None else next(rest) for x in examples), **keywords))

    program.__name__ = FORMAT
    if platforms is not None:
        platforms = compat.export_platforms(
            [platforms] if isinstance(platforms, str) else platforms
        )
    exported = jax.export.export(jax.jit(program), platforms=platforms)(*specs)
    with files.replacing(target) as draft:
        if format == "tensorflow":
            saved_model.write(exported, specs, names, draft)
        else:
            pathlib.Path(draft).write_bytes(exported.serialize())
    return exported


def _require_writer(format: str) -> None:
    if format not in _NEEDS:
        raise ValueError(f"{format!r} is not a format. {suggestion(str(format), _NEEDS)}")
    extra, module = _NEEDS[format]
    try:
        importlib.import_module(module)
        importlib.import_module("jax.export")
    except ImportError as error:
        raise ImportError(
            f"Exporting with format={format!r} needs a library that is missing ({error}). Install "
            f'ntkbatch with its "{extra}" extra, as in `pip install ".[{extra}]"`.'
        ) from error


def _names(function: Callable[..., object], count: int) -> list[str]:
    """The function's own names for its first arguments, or else x1, x2 and so on."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[:count]
    except (TypeError, ValueError):
        parameters = []
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(own) < count:
        return [f"x{i + 1}" for i in range(count)]
    return [name.removesuffix("_or_kernel") for name in own]


def _takes_one_input(function: Callable[..., object]) -> bool:
    """Whether it is known to, under any `batch`, `jit` and `partial`."""
    inner = inspect.unwrap(function)
    if isinstance(inner, functools.partial):
        return _takes_one_input(inner.func)
    return getattr(getattr(inner, "__self__", inner), "_takes_one_input", False) is True


def _specs(sets: list[object], names: list[str], one_input: bool) -> list[object]:
    """The type of each set. Its arrays share one symbol for their first axis."""
    for x, name in zip(sets, names, strict=True):
        if isinstance(x, str) or (isinstance(x, tuple | list) and x and isinstance(x[0], str)):
            raise TypeError(
                f"`export` takes only examples by position, but is given {x!r}. Pass it by "
                f"keyword: `{name}={x!r}`."
            )
    sets = [arrays.as_examples(x, name, one_input) for x, name in zip(sets, names, strict=True)]
    is_open = any(symbolic.any_in(x.shape) for x in jax.tree.leaves(sets))
    symbols = jax.export.symbolic_shape(", ".join(f"n{i + 1}" for i in range(len(sets))))

    def spec(x: jax.ShapeDtypeStruct, symbol: object) -> jax.ShapeDtypeStruct:
        shape = x.shape if is_open else (symbol, *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=")))

    for tree, name in zip(sets, names, strict=True):
        shapes = [x.shape for x in jax.tree.leaves(tree)]
        if not is_open and (() in shapes or len({shape[0] for shape in shapes}) != 1):
            raise ValueError(
                f"The arrays of `{name}` must count the same examples on their first axis, but "
                f"have shapes {shapes}. Pass any other array by keyword, as a constant."
            )
    return [
        jax.tree.map(lambda x, symbol=symbol: spec(x, symbol), tree)
        for tree, symbol in zip(sets, symbols, strict=True)
    ]


def _plain(result: object) -> object:
    """`result` in containers that any process knows."""
    if isinstance(result, Kernel):
        return {name: x for name, x in result.asdict().items() if isinstance(x, jax.Array)}
    if hasattr(result, "_asdict"):
        result = {name: x for name, x in result._asdict().items() if x is not None}
    if isinstance(result, dict):
        return {name: _plain(part) for name, part in result.items()}
    if isinstance(result, list | tuple):
        return type(result)(map(_plain, result))
    return result
