"""Measures a job, and chooses its strategy and its tile."""
