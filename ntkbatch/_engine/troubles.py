"""What goes wrong at some points of a grid. It is kept from the rest, and told once, by name."""

import contextlib
import re
import warnings
from collections.abc import Iterator

import numpy as np

from ntkbatch._core import accuracy

OVERFLOW = (
    "The kernel has non-finite entries (NaN or infinity). If the inputs are finite it overflowed: "
    "use smaller weights or fewer layers, or enable `jax_enable_x64`."
)
_UNSOLVABLE = (accuracy.NonFiniteError, np.linalg.LinAlgError, FloatingPointError, OverflowError)
_MOST_NAMED = 20


class Outcome:
    """How the work on one point went."""

    def __init__(self) -> None:
        self.doubts: list[str] = []
        """The text of each `AccuracyWarning`."""
        self.error: Exception | None = None
        """Why it has no result."""

    @property
    def messages(self) -> list[str]:
        return self.doubts if self.error is None else [failure(self.error)]


def failure(error: Exception) -> str:
    return f"The result is NaN. {error}"


@contextlib.contextmanager
def watched(can_retry: bool = False) -> Iterator[Outcome]:
    """Holds back the warnings and errors that are a point's own. Any others pass."""
    outcome, token = Outcome(), accuracy.can_retry.set(can_retry)
    try:
        with warnings.catch_warnings(action="always", category=accuracy.AccuracyWarning):
            show = warnings.showwarning

            def sort(message: Warning | str, category: type[Warning], *rest: object) -> None:
                if issubclass(category, accuracy.AccuracyWarning):
                    outcome.doubts.append(str(message))
                else:
                    show(message, category, *rest)  # type: ignore[arg-type]

            warnings.showwarning = sort  # type: ignore[assignment]
            yield outcome
    except _UNSOLVABLE as error:
        outcome.error = error.with_traceback(None)  # Its frames hold the kernel.
    finally:
        accuracy.can_retry.reset(token)


def tell(troubles: list[tuple[str, str]]) -> None:
    """From pairs of a point's label and a message, one warning for each kind of message."""
    kinds: dict[str, dict[str, str]] = {}
    for label, message in troubles:
        kinds.setdefault(re.sub(r"\d[\d.e+-]*", "", message), {}).setdefault(label, message)
    for messages in kinds.values():
        (first, message), *others = messages.items()
        named = ", ".join(label for label, _ in others[:_MOST_NAMED])
        more = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        accuracy.warn(f"At {first}: {message}" + f" Likewise at {named}{more}." * bool(others))
