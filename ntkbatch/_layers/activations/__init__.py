"""Functions applied to each entry of a Gaussian input, one family to a file."""
