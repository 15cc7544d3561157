"""Programs in plain JAX, for any device and under any transform. See `docs/fusion.md`."""
