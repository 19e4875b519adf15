"""Learning a sequence of tasks."""
