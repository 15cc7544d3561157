"""The tiles that a job may be cut into, and how many each choice makes."""

import math
from collections.abc import Sequence

from ntkbatch._core.division import ceil_div, even_piece
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, Job, Tile

# Below this many pairs a larger matrix saves more than sharing work between mapped values does.
_PAIRS_BEFORE_MAPPING = 64 * 64


def ladder(job: Job, sizes: Tile) -> list[Tile]:
    """Candidate tiles within `sizes`, smallest first, each about twice the one before."""
    matrices = _matrices(job, sizes)
    knee = next(
        (i for i, shape in enumerate(matrices) if math.prod(shape) >= _PAIRS_BEFORE_MAPPING),
        len(matrices) - 1,
    )
    values = [1] * len(sizes[2:])
    tiles = [(*shape, *values) for shape in matrices[: knee + 1]]
    for dim, size in enumerate(sizes[2:]):
        for values[dim] in _sides(size, size, 1)[1:]:
            tiles.append((*matrices[knee], *values))
    return tiles + [(*shape, *values) for shape in matrices[knee + 1 :]]


def _matrices(job: Job, sizes: Tile) -> list[Tile]:
    n1, n2 = sizes[:2]
    if job.obstacle:
        return [(n1, n2)]
    if job.shapes:
        return [shape for shape in job.shapes if shape[ROWS] <= n1 and shape[COLUMNS] <= n2]
    rows, columns = (
        _sides(n, min(n, job.options.batch_size or n), job.traits.lanes) for n in (n1, n2)
    )
    if job.square:
        return [(side, side) for side in rows]
    shapes: list[Tile] = [(1, 1)]
    for step in range(1, max(len(rows), len(columns))):
        column = columns[min(step, len(columns) - 1)]
        shapes += [(rows[min(i, len(rows) - 1)], column) for i in (step - 1, step)]
    return list(dict.fromkeys(shapes))


def _sides(size: int, bound: int, lanes: int) -> list[int]:
    """Powers of two, each shrunk so that its last tile overlaps little, and then `bound`."""
    sides = []
    for most in (2**power for power in range((bound - 1).bit_length())):
        sides.append(min(most, ceil_div(even_piece(size, most), lanes) * lanes))
    return list(dict.fromkeys([*sides, bound]))


def segments(job: Job, tile: Tile, shards: Sequence[int]) -> list[int]:
    """Into how many pieces each dimension is cut, when it is first split into `shards`."""
    counts = [
        parts * ceil_div(ceil_div(size, parts), max(side, 1))
        for size, side, parts in zip(job.sizes, tile, shards, strict=True)
    ]
    if job.square:
        counts[COLUMNS] = counts[ROWS]
    return counts


def tile_count(job: Job, tile: Tile, shards: Sequence[int]) -> int:
    rows, columns, *values = segments(job, tile, shards)
    return (rows * (rows + 1) // 2 if job.triangle else rows * columns) * math.prod(values)


def local_sizes(job: Job, shards: Sequence[int]) -> Tile:
    """The largest tile on one device."""
    sizes = [ceil_div(size, parts) for size, parts in zip(job.sizes, shards, strict=True)]
    if job.square:
        sizes[COLUMNS] = sizes[ROWS]
    return tuple(sizes)


def name(tile: Tile) -> str:
    values = math.prod(tile[2:])
    return f"{tile[ROWS]} x {tile[COLUMNS]}" + (f" for {values} values" if values > 1 else "")
