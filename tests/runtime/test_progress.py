import io
import sys
import types

import jax
import pytest
from support.kernels import examples, mlp

import ntkbatch as nb
from ntkbatch._runtime import progress

X = examples(12, 3)
CALLS = {
    "rolled": lambda **o: nb.batch(mlp().kernel_fn, 2, 1, **o)(X, None, "ntk"),
    "host loop": lambda **o: nb.batch(mlp().kernel_fn, 2, 1, strategy="jit-before-batch", **o)(
        X, None, "ntk"
    ),
    "mesh": lambda **o: nb.batch(mlp().kernel_fn, 2, 2, **o)(X, None, "ntk"),
    "jit": lambda **o: jax.jit(nb.batch(mlp().kernel_fn, 2, **o), static_argnums=2)(X, None, "ntk"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_bar_counts_every_tile_when_asked_for(call, capsys):
    with jax.default_device(jax.devices("cpu")[0]):
        call(progress=True).block_until_ready()
    assert "21/21" in capsys.readouterr().err


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Cell])
@pytest.mark.parametrize(
    ("wait", "show", "shown"), [(3600, "auto", False), (0, "auto", True), (0, False, False)]
)
def test_only_a_slow_call_gets_a_bar_by_default(monkeypatch, stream, wait, show, shown):
    monkeypatch.setattr(progress, "QUIET_SECONDS", wait)
    monkeypatch.setattr(sys, "stderr", stream())
    CALLS["host loop"](progress=show)
    assert ("21/21" in sys.stderr.getvalue()) == ("\r" in sys.stderr.getvalue()) == shown


@pytest.mark.parametrize(
    ("seconds", "show", "lines"),
    [(50, None, 0), (50, True, 2), (150, None, 3), (86400, None, 36), (86400, False, 0)],
)
def test_a_log_gets_a_rare_line(monkeypatch, capsys, seconds, show, lines):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    with progress.Progress(seconds, show) as bar:
        for now in range(1, seconds + 1):
            bar.move_to(now)
    log = capsys.readouterr().err
    assert "\r" not in log
    assert log.count("\n") == lines
    assert (f"{seconds}/{seconds}" in log) == bool(lines)
