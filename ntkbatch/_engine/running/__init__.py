"""Runs a planned job, now or as a part of a program that is being traced."""
