"""Stepping environments of each kind, and recording their steps."""
