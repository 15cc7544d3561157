"""The `Layer` base, and what checks, lowers and evaluates a tree of layers."""
