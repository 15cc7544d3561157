"""Tests on tiny inputs spend their time compiling, and most of that optimizing."""

import contextlib
import os

import jax
import jaxlib

# The older code generator compiles three times faster. XLA aborts on a flag that it doesn't know.
_HAS_TWO_GENERATORS = jaxlib.__version__.startswith(("0.7.2", "0.10."))
_choices = [{"optimize": True, "usual_generator": True}]


def prepare(device_count):
    """To be called before JAX starts a backend."""
    flags = [
        f"--xla_force_host_platform_device_count={device_count}",
        "--xla_cpu_parallel_codegen_split_count=1",  # The other cores have tests of their own.
        *["--xla_flags_reset=true"] * _HAS_TWO_GENERATORS,  # Read the flags at every compile.
    ]
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    # Otherwise the first process takes most of a GPU, and leaves none for other workers.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _choose(optimize, usual_generator):
    jax.config.update("jax_disable_most_optimizations", not optimize)
    if _HAS_TWO_GENERATORS:
        name = "--xla_cpu_use_fusion_emitters="
        others = [flag for flag in os.environ["XLA_FLAGS"].split() if not flag.startswith(name)]
        os.environ["XLA_FLAGS"] = " ".join([*others, name + str(usual_generator).lower()])


@contextlib.contextmanager
def _compiling(**choice):
    _choices.append(choice)
    _choose(**choice)
    try:
        yield
    finally:
        _choices.pop()
        _choose(**_choices[-1])


def unoptimized():
    """Compiles quickly. Rounding and scratch may differ, so not for tests that are about them."""
    return _compiling(optimize=False, usual_generator=False)


def optimized():
    """Compiles as for a user, within a test or a folder that is otherwise `unoptimized`."""
    return _compiling(optimize=True, usual_generator=True)


def usual_buffers():
    """For tests of memory: the buffers that a user gets, around code that may be unoptimized."""
    return _compiling(optimize=_choices[-1]["optimize"], usual_generator=True)


def for_long_runs():
    """For tests that do much arithmetic, but aren't about its rounding."""
    return _compiling(optimize=True, usual_generator=False)
