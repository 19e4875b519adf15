"""Hindsight for tasks that are given in words."""
