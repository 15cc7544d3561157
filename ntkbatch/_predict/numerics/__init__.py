"""Where a predictor's arrays lie, in which precision, and whether NumPy or JAX works on them."""
