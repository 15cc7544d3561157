"""A job's tiles as one compiled loop, on a device or over a mesh."""
