"""Saving a policy, and using a saved one."""
