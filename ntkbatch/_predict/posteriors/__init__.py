"""What `fit` returns: its questions, its growth and its files."""
