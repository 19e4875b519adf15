"""Seeding what `reset(seed=...)` leaves to chance."""

import gymnasium as gym

from trl_components.envs.statistics.layers import chains
from trl_components.spaces import leaf_spaces


def seed_spaces(env: gym.Env | gym.vector.VectorEnv, seed: int) -> None:
    """For an environment or a wrapper that calls `sample` on one of its spaces."""
    layers = (place.layer for chain in chains(env) for place in chain)
    names = ("action_space", "observation_space")
    spaces = {
        id(x): x
        for layer in layers
        for name in names
        if (x := getattr(layer, name, None)) is not None
    }
    leaves = (
        x
        for space in spaces.values()
        if isinstance(space, gym.Space)
        for _, x in leaf_spaces(space)
    )
    for number, leaf in enumerate(leaves):
        # In place, since a compiled network that holds the space would notice a new generator.
        bits = leaf.np_random.bit_generator
        bits.state = type(bits)([seed, number]).state
