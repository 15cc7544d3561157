"""The C++ kernels and their bindings. See `docs/native.md`."""
