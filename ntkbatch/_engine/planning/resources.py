"""What the scheduler is told about the place where a job will run."""

import dataclasses

from ntkbatch._engine.jobs.job import Tile
from ntkbatch._engine.planning import timing


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where a job is about to run. Bytes are per device."""

    limit: int
    limit_origin: str
    machine: timing.Machine
    devices: int
    shards: Tile
    """Into how many pieces a compiled loop would split each dimension."""
    result_bytes: int
    staged_bytes: int = 0
    """Copies of inputs that a compiled loop would need on the device."""
    shared_bytes: int = 0
    """The part of those that a host loop needs too."""
    stored: bool = False
    traced: bool = False
    largest: Tile | None = None
    exported: bool = False
    """Estimates may then be of a native call, which the program will not hold."""
