"""Writing a file or a directory so that its path never holds half of one."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator


def checked(path: object, marker: str | None) -> pathlib.Path:
    """A path for a file or, given the `marker` file by which one is known, for a directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"`path` must be a path, not {type(path).__name__}. It comes before the examples: "
            "`export(function, path, x1, x2)`."
        )
    target = pathlib.Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory {target.parent} does not exist. Make it first.")
    if marker is None:
        replaceable = target.is_file()
    else:
        replaceable = target.is_dir() and ((target / marker).exists() or not any(target.iterdir()))
    if target.exists() and not replaceable:
        raise FileExistsError(
            f"{target} exists, and is not {'a SavedModel' if marker else 'a file'} to replace. "
            "Choose another path."
        )
    return target


@contextlib.contextmanager
def replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """A path to write to, which takes the place of `target` unless an error is raised."""
    with tempfile.TemporaryDirectory(prefix=".ntkbatch-", dir=target.parent) as folder:
        draft, old = pathlib.Path(folder, "new"), pathlib.Path(folder, "old")
        yield draft
        for file in filter(pathlib.Path.is_file, [draft, *draft.glob("**/*")]):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if target.is_dir():  # No rename replaces a directory that holds anything.
            target.rename(old)
        try:
            draft.replace(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise
