"""A run while it trains: counting, hooks, evaluation, and when to save."""
