"""Convolutional networks on NVIDIA GPUs, by the schedules and formulas of the native kernels."""
