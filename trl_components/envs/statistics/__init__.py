"""The running statistics in an environment's wrappers and transforms."""
