"""What a batched call will do, for people to read."""

import dataclasses
import html
import textwrap

from ntkbatch._runtime.memory import format_bytes


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Plan:
    """How a batched call will run, in how much memory, and why.

    Attributes:
        strategy: "whole", "jit-of-batch", "jit-before-batch" or "batch-only".
        tile: The numbers of examples of `x1` and of `x2` in one tile.
        peak_bytes: The most that the call holds on one device, scratch and result together.
        backend: What computes a tile: "native", "cuda", "xla" or "reference", or "python" for a
            function that JAX cannot trace. It is "native+reference" or "xla+reference" for a
            network of which only a part is fused, while the reference rules compute the rest.
        reason: The numbers that decided the strategy, the tile and the backend.
        memory_limit: The bytes that the call was allowed on each device.
        scratch_bytes: The part of `peak_bytes` that is freed when the call ends.
        result_bytes: The size of the whole result, wherever it goes.
        tile_count: How many tiles are computed, over all devices.
        device_count: How many devices compute them.
        triangle: Whether only one of each two mirrored entries is computed.
        mapped: For each enclosing `vmap`, outermost first, how many values one tile takes and
            how many there are.

    Example:
        >>> kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1)).kernel_fn
        >>> batched = nb.batch(kernel_fn, batch_size=4, device_count=1)
        >>> plan = batched.plan(np.ones((8, 3)), None, "ntk")
        >>> plan.strategy, plan.tile, plan.tile_count, plan.triangle
        ('jit-of-batch', (4, 4), 3, True)
    """

    strategy: str
    tile: tuple[int, int]
    peak_bytes: int
    backend: str
    reason: str
    memory_limit: int
    scratch_bytes: int
    result_bytes: int
    tile_count: int
    device_count: int
    triangle: bool
    mapped: tuple[tuple[int, int], ...]

    def _rows(self) -> list[tuple[str, str]]:
        tile = f"{self.tile[0]} x {self.tile[1]}"
        tile += "".join(f", {part} of {whole} mapped values" for part, whole in self.mapped)
        work = f"{_counted(self.tile_count, 'tile')} on {_counted(self.device_count, 'device')}"
        memory = (
            f"{format_bytes(self.peak_bytes)} of {format_bytes(self.memory_limit)} allowed "
            f"(scratch {format_bytes(self.scratch_bytes)}, "
            f"result {format_bytes(self.result_bytes)})"
        )
        return [
            ("strategy", self.strategy),
            ("backend", self.backend),
            ("tile", tile),
            ("work", work + (", one triangle" if self.triangle else "")),
            ("peak", memory),
            ("reason", self.reason),
        ]

    def __repr__(self) -> str:
        lines = (
            textwrap.fill(text, 96, initial_indent=f"  {name:<10}", subsequent_indent=" " * 12)
            for name, text in self._rows()
        )
        return "\n".join(("Plan", *lines))

    def _repr_html_(self) -> str:
        style = 'style="text-align: left"'
        rows = (
            f"<tr><th {style}>{name}</th><td {style}>{html.escape(text)}</td></tr>"
            for name, text in self._rows()
        )
        return f"<table>{''.join(rows)}</table>"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
