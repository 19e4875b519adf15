"""The changes that turn one environment into a sequence of tasks."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformAction, TransformObservation

from trl_components.errors import InputError, suggest

Indices = Sequence[int] | str


def change_env(
    env: gym.Env,
    *,
    gravity: float = 1.0,
    friction: float = 1.0,
    mass: Mapping[str, float] | None = None,
    negate_actions: Indices = (),
    zero_actions: Indices = (),
    negate_observations: Indices = (),
    zero_observations: Indices = (),
) -> gym.Env:
    """`env` with other physics, controls or sensors. Its spaces stay as they were.

    Args:
        gravity, friction: factors, for a MuJoCo environment, which is changed in place.
        mass: a factor on the mass and inertia of each body that the key names, directly or by
            one of its geoms. `*` is a wildcard.
        negate_actions, zero_actions, negate_observations, zero_observations: indices, or "all".
            An action is negated about the middle of its bounds.
    """
    if gravity != 1 or friction != 1 or mass:
        _change_physics(env.unwrapped, gravity, friction, mass or {})
    if len(negate_actions) or len(zero_actions):
        space: Any = env.action_space
        signs = _signs("action", space, negate_actions, zero_actions)
        is_mirrored = (signs < 0) & space.bounded_below & space.bounded_above
        ends = sum(np.where(is_mirrored, end, 0) for end in (space.low, space.high))
        env = TransformAction(
            env, lambda action: (ends + action * signs).clip(space.low, space.high), space
        )
    if len(negate_observations) or len(zero_observations):
        factors = _signs(
            "observation", env.observation_space, negate_observations, zero_observations
        )
        env = TransformObservation(
            env, lambda observation: observation * factors, env.observation_space
        )
    return env


def _signs(name: str, space: Any, negated: Indices, zeroed: Indices) -> np.ndarray:
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
        raise InputError(f"Only flat vectors can be negated or zeroed, and the {name} is {space}.")
    signs = np.ones(space.shape, space.dtype)
    for indices, value in ((negated, -1), (zeroed, 0)):
        chosen: Any = range(len(signs)) if indices == "all" else indices
        if any(index not in range(len(signs)) for index in chosen):
            raise InputError(
                f"The {name} has indices 0 to {len(signs) - 1}, so {indices} will not do."
            )
        signs[list(chosen)] = value
    return signs


def _change_physics(env: Any, gravity: float, friction: float, mass: Mapping[str, float]) -> None:
    if not hasattr(getattr(env, "model", None), "geom_friction"):
        raise InputError(
            "gravity, friction and mass apply to MuJoCo environments. For others, give the task "
            "kwargs, such as {g: 2.0} for Pendulum."
        )
    import mujoco

    model = env.model
    model.opt.gravity[:] *= gravity
    model.geom_friction[:] *= friction  # On every geom: a contact takes the larger of its two.
    model.pair_friction[:] *= friction
    bodies = {model.geom(i).name: int(model.geom_bodyid[i]) for i in range(model.ngeom)}
    bodies |= {model.body(i).name: i for i in range(model.nbody)}
    for pattern, factor in mass.items():
        chosen = list({body for name, body in bodies.items() if fnmatch.fnmatchcase(name, pattern)})
        if not chosen:
            raise InputError(f"No body or geom is called {pattern!r}.{suggest(pattern, bodies)}")
        model.body_mass[chosen] *= factor
        model.body_inertia[chosen] *= factor
    mujoco.mj_setConst(model, env.data)
