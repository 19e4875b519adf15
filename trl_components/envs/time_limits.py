"""Applying `max_episode_steps`, so that an environment's own limit never wins in silence."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torchrl.envs import EnvBase, StepCounter

from trl_components.envs.batched.interfaces import Batch

LIMIT = "max_episode_steps"


def offering_limit(
    make: Callable[..., object], kwargs: Mapping[str, object]
) -> tuple[object, bool]:
    """What `make` gives, and whether it took the limit. Only a call shows that for `**kwargs`."""
    try:
        return make(**kwargs), LIMIT in kwargs
    except TypeError as error:
        if LIMIT not in kwargs or LIMIT not in str(error):
            raise
    return make(**{name: x for name, x in kwargs.items() if name != LIMIT}), False


def passing_limit(spec: EnvSpec, steps: int | None) -> EnvSpec:
    """Gymnasium keeps the limit to itself, even if the constructor has one by that name."""
    if steps is None or steps <= 0 or (entry := spec.entry_point) is None:
        return spec
    make = entry if callable(entry) else load_env_creator(entry)
    has_own = LIMIT in inspect.signature(make).parameters
    return replace(spec, kwargs={**spec.kwargs, LIMIT: steps}) if has_own else spec


def limited(env: gym.Env, steps: int | None) -> gym.Env:
    if not steps:
        return env
    name = "_max_episode_steps"  # TimeLimit has no public name for it.
    if env.has_wrapper_attr(name) and (own := env.get_wrapper_attr(name) or steps) < steps:
        raise ValueError(
            f"it has its own time limit of {own} steps. Give it an argument {LIMIT}, "
            "and set the limit by that."
        )
    return gym.wrappers.TimeLimit(env, steps)


def limited_batch(batch: Batch, steps: int | None, is_taken: bool) -> Batch:
    """One of TorchRL's gets a counter in any case, since `**kwargs` may have dropped the limit."""
    if steps and isinstance(batch, EnvBase):
        return batch.append_transform(StepCounter(steps))
    if steps and not is_taken:
        raise TypeError("it gives a batch that is not TorchRL's, which needs its own time limit.")
    return batch
