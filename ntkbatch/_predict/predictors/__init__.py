"""The predictors of neural-tangents, which follow training over time."""
