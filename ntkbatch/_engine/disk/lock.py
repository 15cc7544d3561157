"""One writer for each store. The system frees the lock when its process ends, however it ends."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Iterator

FILE = ".writing"


@contextlib.contextmanager
def writing(folder: pathlib.Path) -> Iterator[None]:
    """Holds `folder`, which is made if need be. Raises ValueError if another call holds it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / FILE
    with path.open("ab") as file:  # NFS locks only a file that is open for writing.
        # The last holder may have removed the file since it was opened.
        if not (_lock(file.fileno(), folder) and _is_at(file.fileno(), path)):
            raise ValueError(
                f"{folder} is being written by another call. Wait until that has ended, or give "
                "`out=` another path."
            )
        try:
            yield
        finally:
            if _is_at(file.fileno(), path):
                with contextlib.suppress(OSError):
                    path.unlink()


def _lock(descriptor: int, folder: pathlib.Path) -> bool:
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError) as error:
        logging.getLogger("ntkbatch").warning(
            "%s cannot be locked (%s). Do not run this call twice at once.", folder, error
        )
    return True


def _is_at(descriptor: int, path: pathlib.Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
