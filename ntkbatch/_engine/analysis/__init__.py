"""Reads a call: which arrays follow the examples, and whether it can be cut into tiles."""
