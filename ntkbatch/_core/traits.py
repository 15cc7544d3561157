"""What one of our kernel functions tells the engine, beyond being callable."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from ntkbatch._core.node import Node


class Traits(NamedTuple):
    """Facts about one call, known from shapes and static fields alone."""

    backend: str
    """What computes it: a backend's name, "reference", or both, as in "native+reference"."""
    reason: str
    """Why that backend, as a sentence for the plan."""
    example_axis: int | None = 0
    """The axis of every input that counts examples, or None if the inputs disagree."""
    diagonal_spatial: bool = False
    """Whether spatial axes of the result come singly, (H, W), not in pairs, (H, H, W, W)."""
    pair_seconds: float | None = None
    """Rough time for one pair of examples on one CPU core, where the jaxpr would not show it."""
    lanes: int = 1
    """Tile sides that are multiples of this waste no vector lanes."""
    blocked: bool = False
    """Whether it blocks for the cache by itself, so that on a CPU a larger tile is never slower."""
    compares_sets: bool = False
    """Whether entry (i, i) changes when x1 as a whole equals x2, as under Dropout."""
    obstacle: str | None = None
    """Why it cannot be cut into tiles, as a clause that follows "because"."""
    opaque: bool = False
    """Whether it runs code of the user's, which may close over values or couple examples."""
    separable: bool = False
    """Whether that code was shown to treat examples independently."""
    symmetric: bool = False
    """Whether it was also shown that with `x2=None` one triangle gives the other."""
    zipped: bool = False
    """Whether example i of x1 meets only example i of x2."""
    settings: Any = None
    """What it decided for this call. Each tile is computed by `_configured(settings)`."""
    portable_backend: str | None = None
    """What computes its derivatives and its exports, if `backend` does not."""
    backward_cost: float | None = None
    """If `backend` has a backward pass all the same, its rough time over that of the values."""
    transposed: "Traits | None" = None
    """Of a forward derivative: the traits of its transpose, if those are others."""
    shortcut: str = ""
    """A sentence on what could stand in for a kernel that would take days."""

    def made_portable(self, what: str) -> "Traits":
        """Those of `what`, such as "Derivatives", which only plain JAX can compute."""
        if self.portable_backend is None:
            return self
        reason = f'{what} run on "{self.portable_backend}".'
        if self.backend.endswith("+reference"):  # It names the layer that is the cause.
            reason += f" For the values: {self.reason}"
        return self._replace(backend=self.portable_backend, reason=reason, portable_backend=None)


class Family(NamedTuple):
    """Kernel functions that start alike, and one function that computes their start once."""

    places: list[int]
    """Those of its members among the functions that were offered, in the order of its results."""
    function: "KernelFunction"
    """Its results have a leading axis of members, if there are several."""


class KernelFunction(Node, abc.ABC):
    """A kernel function that is symmetric, treats examples independently, and is a pytree.

    It closes over nothing: all its data are leaves. It takes `(x1, x2, get, **options)`. Users
    hold these objects, so the members below have an underscore; they are the engine's to call.
    """

    _takes_compute_dtype: ClassVar[bool] = False
    """Whether `compute_dtype="float64"` makes it more precise."""

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def _traits(self, *args: object, **kwargs: object) -> Traits:
        """Describes the call with these arguments, in which arrays may be `ShapeDtypeStruct`s.

        Raises whatever the call itself would for an invalid network, input or option.
        """

    def _traits_within(
        self, memory_limit: int | None, args: Sequence[object], kwargs: dict[str, object]
    ) -> Traits:
        """`_traits`, for a function that can split its own work to keep to a limit."""
        return self._traits(*args, **kwargs)

    @property
    def _takes_one_input(self) -> bool:
        """Whether a set is known to be one array, so that a list of arrays is its rows."""
        return False

    def _configured(self, settings: Any) -> "KernelFunction":
        """The same function, keeping to the `settings` of its traits."""
        return self

    def _examples(self, x: Any) -> Any:
        """A set of examples in the form in which this function takes tiles of it."""
        return x

    def _packed(self, *args: object, **kwargs: object) -> "KernelFunction":
        """The same function with few leaves, for calls like this one on sets of any size."""
        return self

    @classmethod
    def _families(cls, functions: Sequence[Self], most: int) -> list[Family]:
        """Functions of this class, in families of at most `most`. Each is in one."""
        return [Family([place], function) for place, function in enumerate(functions)]

    def _stands_in(self, last: Self, /, *args: object, **kwargs: object) -> bool:
        """Whether a family's function can serve this call as well as its `last` member does."""
        return False


def takes_one_input(function: object) -> bool:
    """Whether it is a kernel function of ours for which a list of arrays is one set's rows."""
    return isinstance(function, KernelFunction) and function._takes_one_input
