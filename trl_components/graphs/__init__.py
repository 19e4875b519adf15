"""Tracing, compiling and recording functions of tensors. It knows no RL."""
