"""`alias_neural_tangents`: stand-ins in `sys.modules` for each module of neural-tangents."""

import importlib.machinery
import sys
import types
from typing import NoReturn

from ntkbatch import predict, stax, typing
from ntkbatch._alias import helpers

_ROOT, _RELEASE = "neural_tangents", "0.6.5"
_EMPIRICAL = (
    "NtkImplementation empirical_kernel_fn empirical_nngp_fn empirical_ntk_fn "
    "empirical_ntk_vp_fn linearize taylor_expand"
)
_STAX_PARTS = "branching combinators elementwise linear requirements"
_OLD_UTILS = {
    "batch": "batching",
    "empirical": "empirical",
    "monte_carlo": "monte_carlo",
    **{name: f"utils.{name}" for name in ("dataclasses", "kernel", "typing", "utils")},
}
"""Early releases had these under `utils`, and this is where in `_src` they went."""

_TENSORFLOW = "empirical_ntk_fn_tf get_apply_fn_and_params"
_LACKING = {
    "experimental": _TENSORFLOW,
    "experimental.empirical_tf": "",
    "experimental.empirical_tf.empirical": _TENSORFLOW,
    "_src.stax.requirements": "mean_and_var",
    "_src.utils.dataclasses": "dataclass field",
    "_src.utils.rules": "JACOBIAN_RULES STRUCTURE_RULES Structure get_structure",
    "_src.utils.utils": (
        "all_none axis_after_dot canonicalize_axis canonicalize_get canonicalize_idx "
        "diagonal_between double_tuple get_namedtuple interleave_ones is_list_or_tuple "
        "is_nt_tree_of mask mod nt_tree_fn outer_prod reverse_zipped size_at slice_shape "
        "split_kwargs wraps x1_is_x2 zip_flat"
    ),
}
"""What neural-tangents has in each module, and ntkbatch has not."""


class _StandIn(types.ModuleType):
    def __init__(self, path: str, names: dict[str, object]) -> None:
        name = f"{_ROOT}.{path}".rstrip(".")
        super().__init__(name, f"What ntkbatch has of {name}.")
        # With an empty path, no submodule comes from a neural-tangents that is installed.
        spec = importlib.machinery.ModuleSpec(name, None, origin="ntkbatch", is_package=True)
        vars(self).update(names, __spec__=spec, __path__=[], __package__=name, __file__=__file__)

    def __getattr__(self, name: str) -> NoReturn:
        path = self.__name__.partition(".")[2]
        text = f"{self.__name__} is an alias of ntkbatch, which has no {name!r} there."
        if name not in _LACKING.get(path, "").split():
            raise AttributeError(text)
        remedy = "Define it in your own code."
        if path.startswith("experimental"):
            remedy = "Pass a Keras 3 model to `empirical_ntk_fn` instead."
        # Python would replace the message of an AttributeError in `from ... import`.
        raise ImportError(f"{text} {remedy}", name=self.__name__)


def alias_neural_tangents() -> None:
    """Makes `import neural_tangents` and its submodules give ntkbatch, in this process.

    Call it before the code that imports them. The private modules that research code uses, such
    as `_src.utils.kernel`, are included. A second call does nothing.

    Returns:
        None.

    Raises:
        RuntimeError: If the real package has been imported.

    Example:
        >>> nb.alias_neural_tangents()  # doctest: +SKIP
        >>> from neural_tangents import stax  # doctest: +SKIP
        >>> stax.Relu is nb.stax.Relu
        True
    """
    if isinstance(sys.modules.get(_ROOT), _StandIn):
        return
    if sys.modules.get(_ROOT) is not None:
        raise RuntimeError(
            "neural_tangents is imported already, and code that holds it would go on using it. "
            "Call `alias_neural_tangents()` before the first import of it; in a notebook, "
            "restart the kernel first."
        )
    modules: dict[str, types.ModuleType] = {"stax": stax, "predict": predict}
    modules |= {path: _StandIn(path, names) for path, names in _contents().items()}
    modules |= {f"utils.{old}": modules[f"_src.{new}"] for old, new in _OLD_UTILS.items()}
    for path, module in modules.items():
        if path:
            parent, _, name = path.rpartition(".")
            setattr(modules[parent], name, module)
        sys.modules[f"{_ROOT}.{path}".rstrip(".")] = module


def _contents() -> dict[str, dict[str, object]]:
    """The names in each stand-in, by its path under the root."""
    top = sys.modules["ntkbatch"]  # It imports this module.

    def of(module: types.ModuleType, names: str = "") -> dict[str, object]:
        return {name: getattr(module, name) for name in names.split() or module.__all__}

    layers = of(stax) | of(top, "Kernel")
    rules = layers | of(helpers, "get_diagonal get_diagonal_outer_prods get_req")
    default = {"DEFAULT_NTK_IMPLEMENTATION": top.NtkImplementation.JACOBIAN_CONTRACTION}
    return {
        **{path: {} for path in ("_src", "_src.utils", "utils", *_LACKING)},
        "": of(top) | {"__version__": _RELEASE},
        "_src.batching": of(top, "batch"),
        "_src.empirical": of(top, _EMPIRICAL) | default,
        "_src.monte_carlo": of(top, "monte_carlo_kernel_fn"),
        "_src.predict": of(predict),
        "_src.stax": layers,  # It was one module before it was a package.
        **{f"_src.stax.{part}": rules for part in _STAX_PARTS.split()},
        "_src.utils.kernel": of(top, "Kernel"),
        "_src.utils.typing": of(typing),
        "_src.utils.utils": of(helpers, "make_2d unzip_axes zip_axes") | of(typing, "Axes PyTree"),
    }
