"""A job, which is a function of blocks, and the jobs that transforms derive from it."""
