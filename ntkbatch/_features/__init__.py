"""Finite features whose inner products approximate a network's kernel."""
