"""Structured derivatives: Jacobians kept as factors, and their inner products."""
