"""Relabelling samples with what their episodes achieved."""
