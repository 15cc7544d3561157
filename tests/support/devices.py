"""Devices for the tests that need several."""

import jax


def at_least(count):
    """The GPUs, if there are so many, or else the virtual CPUs."""
    return jax.devices(None if jax.device_count() >= count else "cpu")
