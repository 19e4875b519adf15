"""Learning from the rollouts of a dynamics model."""
