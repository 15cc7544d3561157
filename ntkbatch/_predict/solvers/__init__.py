"""Ways to solve with a kernel: by its factors, its eigenvectors, or its products."""
