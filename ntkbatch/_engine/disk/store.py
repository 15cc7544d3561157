"""Kernels on disk: the Zarr store that `out=` names, and what makes it safe to resume.

A chunk is written under another name and then renamed, and a chunk that was never written reads
as NaN. So the chunk files, each with its checksum, are themselves the record of what is done.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import shutil
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ntkbatch._core.types import Shape
from ntkbatch._engine.disk import lock
from ntkbatch._engine.disk.fingerprint import Fingerprint
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

if TYPE_CHECKING:
    from zarr import Array

FORMAT = 2
"""Format 1 has neither checksums nor constants. A store keeps the format that it began in."""
_KEY, _METADATA = "ntkbatch", "zarr.json"
_UNFINISHED_FILES = "*.partial"
_ADVICE = "It was left as it is. Give `out=` another path, or delete this one."
Point = tuple[int, ...]
Chunk = tuple[int, int]


def checked_path(out: object) -> pathlib.Path:
    if not isinstance(out, str | os.PathLike):
        raise TypeError(f"`out` must be the path of a Zarr store, not {type(out).__name__}.")
    if "://" in str(out) or not str(out):
        raise ValueError(f"out={out!r} is not a path. Give a folder on a mounted file system.")
    _zarr()
    return pathlib.Path(out).expanduser().absolute()


def _zarr() -> ModuleType:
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


class Record(NamedTuple):
    """What a store says of itself."""

    format: int
    complete: bool
    chunk: Chunk
    fingerprint: Fingerprint


@dataclasses.dataclass(frozen=True)
class Store:
    """One array for each of `specs`, after the axes of `grid`. One named "" is the root."""

    path: pathlib.Path
    grid: Shape
    specs: dict[str, BlockSpec]
    fingerprint: Fingerprint
    labels: dict[str, list[object]]
    """The values along each axis of `grid`."""

    def record(self) -> Record | None:
        """That of this call's store, or None if the path is free. Refuses anything else."""
        path, leftovers = self.path, (f"zarr.{_UNFINISHED_FILES}", lock.FILE)
        if not path.exists() or (
            path.is_dir() and all(any(map(file.match, leftovers)) for file in path.iterdir())
        ):
            return None
        if not (path / _METADATA).is_file() or (fields := self._fields()) is None:
            raise FileExistsError(f"{path} holds something that is not a kernel store. {_ADVICE}")
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {fields['format']}, and this version of ntkbatch reads "
                f"formats up to {FORMAT}. It was left as it is. Upgrade ntkbatch."
            )
        with self._reading(""):
            constants = {} if fields["format"] == 1 else dict(fields["constants"])
            stored = Fingerprint(fields["digest"], fields["samples"], constants)
            rows, columns = fields["chunk"]
            record = Record(fields["format"], fields["complete"], (rows, columns), stored)
            difference = self.fingerprint.difference(stored, next(iter(self.specs.values())).dtype)
        if difference:
            raise self.refusal(difference)
        self._check_layout(record)
        return record

    def refusal(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.path} was written by a different call, with {difference}. {_ADVICE}"
        )

    def metadata(self) -> bytes:
        """The root's own text, or nothing if it is gone."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / _METADATA).read_bytes()
        return b""

    def _fields(self) -> dict[str, Any] | None:
        """None for a sound Zarr store that is not a kernel's."""
        with self._reading(""):
            text = self.metadata()
            if _KEY not in json.loads(text).get("attributes", ()) and b'"samples"' not in text:
                return None
            return dict(_zarr().open(self.path, mode="r").attrs[_KEY])

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except Exception as error:  # Zarr has no one type for metadata that it cannot read.
            raise ValueError(
                f"{self.path / name / _METADATA} is damaged ({error!r}), so the store cannot be "
                f"trusted. {_ADVICE}"
            ) from error

    def _check_layout(self, record: Record) -> None:
        """Sound chunks would still be misread under another shape, type or byte order."""
        for name in (name for name in self.specs if (self.path / name / _METADATA).exists()):
            with self._reading(name):
                expected = self._new_array({}, name, record.format, record.chunk, None).metadata
                actual = _zarr().open_array(self.path / name, mode="r").metadata
                for field in ("shape", "data_type", "chunk_grid", "chunk_key_encoding", "codecs"):
                    if getattr(actual, field) != getattr(expected, field):
                        raise ValueError(f"its {field} is not that of this call")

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

    def create(self, chunk: Chunk) -> None:
        """Makes whatever is missing, root first, so that a killed attempt can be taken up."""
        if self.record() is None:
            attributes = {
                _KEY: {
                    "format": FORMAT,
                    "complete": False,
                    "chunk": list(chunk),
                    "grid": [[name, values] for name, values in self.labels.items()],
                    **dataclasses.asdict(self.fingerprint),
                }
            }
            draft: dict[str, Any] = {}
            if "" in self.specs:
                self._new_array(draft, "", FORMAT, chunk, attributes)
            else:
                _zarr().create_group(draft, attributes=attributes, zarr_format=3)
            _write_once(self.path / _METADATA, draft[_METADATA].to_bytes())
        record = self.record()
        assert record is not None
        for name in self.lacking():
            self._new_array(self.path / name, name, record.format, record.chunk, None)

    def lacking(self) -> list[str]:
        """The arrays that have yet to be made."""
        return [name for name in self.specs if not (self.path / name / _METADATA).exists()]

    def _new_array(
        self, place: object, name: str, format: int, chunk: Chunk, attributes: object
    ) -> "Array":
        spec = self.specs[name]
        return _zarr().create_array(
            place,
            shape=(*self.grid, *spec.shape),
            chunks=(*[1] * len(self.grid), *(max(1, side) for side in spec.block_shape(chunk))),
            dtype=spec.dtype,
            fill_value=np.nan,
            # Kernels hardly compress.
            compressors=None if format == 1 else _zarr().codecs.Crc32cCodec(),
            attributes=attributes,
            zarr_format=3,
        )

    def has(self, point: Point, index: Sequence[int]) -> bool:
        """Whether every array has a file for the chunk with this row and column `index`."""
        for name, spec in self.specs.items():
            by_axis = dict(zip(spec.axes, index, strict=True))
            key = (*point, *(by_axis.get(axis, 0) for axis in range(len(spec.shape))))
            if not os.path.isfile(os.path.join(self.path, name, "c", *map(str, key))):
                return False
        return True

    def arrays(self, mode: str) -> list["Array"]:
        zarr = _zarr()
        with zarr.config.set({"array.write_empty_chunks": True}):
            return [zarr.open_array(self.path / name, mode=mode) for name in self.specs]

    def update(self, **changes: object) -> None:
        """Changes fields of the record."""
        fields = self._fields()
        assert fields is not None
        if fields | changes != fields:
            _zarr().open(self.path, mode="r+").attrs[_KEY] = fields | changes

    def remove_leftovers(self) -> None:
        for file in self.path.rglob(_UNFINISHED_FILES):
            file.unlink(missing_ok=True)


def _write_once(path: pathlib.Path, content: bytes) -> None:
    """Of several processes only the first writes, even on a file system that has no locks."""
    with contextlib.suppress(FileExistsError), path.open("xb", buffering=0) as file:
        try:
            file.write(content)
        except BaseException:
            path.unlink()
            raise
