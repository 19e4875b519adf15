"""A ring of transitions, and how samples are put together from it."""
