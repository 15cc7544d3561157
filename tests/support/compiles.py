"""Counting the programs that XLA compiles."""

import contextlib

import jax

_open = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **details: [
        seen.append(details.get("fun_name")) for seen in _open if "backend_compile" in event
    ]
)


@contextlib.contextmanager
def compiled():
    """A list that gains an entry for each."""
    _open.append([])
    try:
        yield _open[-1]
    finally:
        _open.pop()
