"""Runs that other libraries logged. Each reader makes `Log`s, and `adopting` makes them runs."""
