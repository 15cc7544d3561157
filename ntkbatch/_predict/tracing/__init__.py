"""Solving and reporting under `jit`, `vmap` and `grad`, where no value is known."""
