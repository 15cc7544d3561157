"""The scores of a search so far, and the folder in which `out=` keeps them."""

import contextlib
import dataclasses
import json
import os
import pathlib
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ntkbatch._engine.disk import lock
from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._runtime import files, processes

FORMAT = 1
_FILE = "search.json"
_SECONDS_BETWEEN_SAVES = 1.0
_ADVICE = "It was left as it is. Give `out=` another path, or delete this one."


def checked_path(out: object) -> pathlib.Path:
    if not isinstance(out, str | os.PathLike) or "://" in str(out) or not str(out):
        raise TypeError(f"`out` must be the path of a folder on this machine, not {out!r}.")
    return pathlib.Path(out).expanduser().absolute()


class Journal:
    """A row of `scores` for each point, and the warnings of those that are done."""

    def __init__(self, points: int, ridges: int) -> None:
        self.scores = np.full((points, ridges), np.nan)
        self.done: dict[int, list[str]] = {}
        self._file: tuple[pathlib.Path, dict[str, object]] | None = None
        self._saved = time.monotonic(), 0

    @property
    def lacking(self) -> list[int]:
        return [index for index in range(len(self.scores)) if index not in self.done]

    def add(self, index: int, scores: np.ndarray, messages: list[str]) -> None:
        self.scores[index] = scores
        self.done[index] = messages
        if time.monotonic() - self._saved[0] > _SECONDS_BETWEEN_SAVES:
            self._save()

    @contextlib.contextmanager
    def kept_in(
        self, folder: pathlib.Path, fingerprint: Fingerprint, labels: dict[str, Any]
    ) -> Iterator[None]:
        """Takes up what `folder` has of this search, and keeps it there, however the block ends.

        Every process reads it, and the first one writes.
        """
        with contextlib.ExitStack() as stack:
            with processes.together(folder):
                self._read(folder, fingerprint)
                if self.lacking and jax.process_index() == 0:
                    stack.enter_context(lock.writing(folder))
                    self._read(folder, fingerprint)  # Another call may have come between.
                    self._file = folder / _FILE, labels | dataclasses.asdict(fingerprint)
                    self._saved = time.monotonic(), -1
                    self._save()
                    stack.callback(self._save)
            if processes.least(len(self.done)) != -processes.least(-len(self.done)):
                raise OSError(f"Every process must see the same {folder}, on a shared file system.")
            yield

    def _save(self) -> None:
        if self._file is None or self._saved[1] == len(self.done):
            return
        path, identity = self._file
        done = {
            str(index): {"scores": list(map(repr, self.scores[index].tolist())), "warnings": texts}
            for index, texts in self.done.items()
        }
        record = identity | {"done": done}
        with files.replacing(path) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "crc32": _checksum(record), **record}))
        self._saved = time.monotonic(), len(self.done)

    def _read(self, folder: pathlib.Path, fingerprint: Fingerprint) -> None:
        path = folder / _FILE
        if not path.is_file():
            is_free = folder.is_dir() and all(f.name.startswith(".") for f in folder.iterdir())
            if folder.exists() and not is_free:
                raise FileExistsError(f"{folder} holds something that is not a search. {_ADVICE}")
            return
        record = _record(path)
        stored = Fingerprint(record["digest"], record["samples"], record["constants"])
        if difference := fingerprint.difference(stored, np.dtype(np.float32)):
            raise ValueError(f"{folder} is from a different search, with {difference}. {_ADVICE}")
        for index, point in record["done"].items():
            self.scores[int(index)] = list(map(float, point["scores"]))
            self.done[int(index)] = point["warnings"]


def _record(path: pathlib.Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_bytes()))
        version = int(record.pop("format"))
        if version <= FORMAT and (version < 1 or record.pop("crc32") != _checksum(record)):
            raise ValueError("its checksum is wrong")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). {_ADVICE}") from error
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, from a later release. Upgrade ntkbatch.")
    return record


def _checksum(record: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
