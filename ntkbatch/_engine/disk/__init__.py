"""Kernels in a Zarr store, which a killed call can resume."""
