"""Benchmarks of the engine. Each prints a Markdown table, and fails if it misses its target.

Run `python benchmarks/engine` for all of them, or name some. Linux only: it reads /proc.
"""

import importlib
import sys

NAMES = ("memory", "choice", "limits", "overhead", "scaling", "disk")
ON_REQUEST = ("fits",)
"""Prediction under `vmap`, which solves 20,000 regressions."""

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*NAMES, *ON_REQUEST}:
        known = ", ".join(NAMES + ON_REQUEST)
        sys.exit(f"No benchmark is named {', '.join(unknown)}. There are {known}.")
    missed = [name for name in sys.argv[1:] or NAMES if not importlib.import_module(name).main()]
    sys.exit(f"Targets were missed in: {', '.join(missed)}." if missed else 0)
