"""`search`: the scores of a family of networks, from kernels that are never all held."""
