"""Kernels on disk: the Zarr store that `out=` names, and what makes it safe to resume.

A chunk is written under another name and then renamed, and a chunk that was never written reads
as NaN. So the chunk files are themselves the record of what is done.
"""

import contextlib
import dataclasses
import math
import os
import pathlib
import shutil
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

FORMAT = 1
_KEY = "ntkbatch"
_UNFINISHED_FILES = "*.partial"


def checked_path(out: Any) -> pathlib.Path:
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"`out` must be the path of a Zarr store, not {type(out).__name__}.")
    if "://" in str(out) or not str(out):
        raise ValueError(f"out={out!r} is not a path. Give a folder on a mounted file system.")
    _zarr()
    return pathlib.Path(out).expanduser().absolute()


def _zarr() -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError(
            '`out=` needs Zarr. Install ntkbatch with its "zarr" extra, as in '
            '`pip install ".[zarr]"`.'
        ) from error
    if int(zarr.__version__.partition(".")[0]) < 3:
        raise ImportError(
            f'`out=` needs Zarr 3, not {zarr.__version__}. Install ntkbatch with its "zarr" extra.'
        )
    return zarr


@dataclasses.dataclass(frozen=True)
class Store:
    """One array for each of `ports`, after the axes of `grid`. One named "" is the root."""

    path: pathlib.Path
    grid: tuple[int, ...]
    ports: dict[str, BlockSpec]
    fingerprint: Fingerprint
    labels: dict[str, list[Any]]
    """The values along each axis of `grid`."""
    opened: float = dataclasses.field(default_factory=time.time)

    def existing_chunk(self) -> tuple[int, int] | None:
        """The rows and columns of a chunk, or None if the path is free. Writes nothing."""
        path = self.path
        if not path.exists() or (
            path.is_dir() and all(p.match(f"zarr.{_UNFINISHED_FILES}") for p in path.iterdir())
        ):
            return None
        record = self._record()
        advice = "It was left as it is. Give `out=` another path, or delete this one."
        if record is None:
            raise FileExistsError(f"{path} holds something that is not a kernel store. {advice}")
        if record.get("format") != FORMAT:
            raise ValueError(
                f"{path} has format {record.get('format')}, and this version of ntkbatch reads "
                f"format {FORMAT}. It was left as it is. Upgrade ntkbatch."
            )
        stored = Fingerprint(record["digest"], record["samples"])
        difference = self.fingerprint.difference(stored, next(iter(self.ports.values())).dtype)
        if difference:
            raise ValueError(f"{path} was written by a different call, with {difference}. {advice}")
        return record["chunk"][0], record["chunk"][1]

    def _record(self) -> dict[str, Any] | None:
        if not (self.path / "zarr.json").is_file():
            return None
        try:
            record = _zarr().open(self.path, mode="r").attrs.get(_KEY)
        except (ValueError, TypeError, KeyError):
            return None
        return record if isinstance(record, dict) else None

    def require_room(self, needed: int) -> None:
        folder = next(p for p in (self.path, *self.path.parents) if p.exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise MemoryBudgetError(
                f"The result needs {format_bytes(needed)} more on disk, but {folder} has "
                f"{format_bytes(free)} free. Make room, or give `out=` a path on another disk. If "
                "the result has spatial axes, end the network with Flatten or GlobalAvgPool.",
                needed,
                free,
            )

    def create(self, chunk: tuple[int, int]) -> None:
        """Makes whatever is missing, root first, so that a killed attempt can be taken up."""
        zarr = _zarr()
        record = {
            "format": FORMAT,
            "complete": False,
            "chunk": list(chunk),
            "grid": [[name, values] for name, values in self.labels.items()],
            **dataclasses.asdict(self.fingerprint),
        }
        if "" not in self.ports and not (self.path / "zarr.json").exists():
            zarr.create_group(self.path, attributes={_KEY: record}, zarr_format=3)
        for name, port in self.ports.items():
            if not (self.path / name / "zarr.json").exists():
                zarr.create_array(
                    self.path / name,
                    shape=(*self.grid, *port.shape),
                    chunks=self._chunk_shape(port, chunk),
                    dtype=port.dtype,
                    fill_value=np.nan,
                    compressors=None,  # Kernels hardly compress, and a chunk's size is then known.
                    attributes=None if name else {_KEY: record},
                    zarr_format=3,
                )

    def _chunk_shape(self, port: BlockSpec, chunk: Sequence[int]) -> tuple[int, ...]:
        return (*[1] * len(self.grid), *(max(1, side) for side in port.block_shape(chunk)))

    def has(self, point: tuple[int, ...], chunk: Sequence[int], index: Sequence[int]) -> bool:
        """Whether every array holds all of the chunk with this row and column `index`."""
        for name, port in self.ports.items():
            by_axis = dict(zip(port.axes, index, strict=True))
            key = (*point, *(by_axis.get(axis, 0) for axis in range(len(port.shape))))
            size = math.prod(self._chunk_shape(port, chunk)) * port.dtype.itemsize
            try:
                if os.stat(os.path.join(self.path, name, "c", *map(str, key))).st_size != size:
                    return False
            except FileNotFoundError:
                return False
        return True

    def arrays(self, mode: str) -> list[Any]:
        zarr = _zarr()
        with zarr.config.set({"array.write_empty_chunks": True}):
            return [zarr.open_array(self.path / name, mode=mode) for name in self.ports]

    def mark(self, complete: bool) -> None:
        record = self._record()
        assert record is not None
        if record["complete"] != complete:
            if complete:
                for leftover in self.path.rglob(_UNFINISHED_FILES):
                    with contextlib.suppress(FileNotFoundError):
                        if leftover.stat().st_mtime < self.opened:  # Or another run is writing it.
                            leftover.unlink()
            _zarr().open(self.path, mode="r+").attrs[_KEY] = record | {"complete": complete}
