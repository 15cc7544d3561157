"""Linear algebra on a kernel: by its Cholesky factor, its eigenvectors, or its products."""
