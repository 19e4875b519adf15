"""From observations to actions, by a policy."""
