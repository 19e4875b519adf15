"""Simulators that step many copies at once."""
