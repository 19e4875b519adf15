"""Default settings of each recipe, and presets."""
