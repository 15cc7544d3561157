"""Every kernel that a predictor asks for, from its function and its sets of examples."""
