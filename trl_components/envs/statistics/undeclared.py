"""Finding wrappers and transforms that learn from earlier episodes, and do not say so."""

import copy
import warnings
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from trl_components.envs.statistics.keepers import keeper_at
from trl_components.envs.statistics.layers import Place, chains, leaves_of
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError
from trl_components.process.seeding import preserved_random_state
from trl_components.protocols import Learnt
from trl_components.spaces import Key

_KNOWN = ("gymnasium", "torchrl", "trl_components")
_STEPS = 3

Attributes = list[dict[str, object]]
Shown = dict[Learnt, list[np.ndarray]]


def check_declared(env: object) -> None:
    """Refuse an environment whose wrappers make one episode depend on what another one held.

    It plays a few steps. Evaluation would start such a wrapper afresh, and so would a resume.
    """
    places = [place for chain in chains(env) for place in chain[:-1]]
    layers = list({id(x.layer): x.layer for x in places if _is_unknown(x)}.values())
    if not layers:
        return
    with warnings.catch_warnings(action="ignore"), Normalizers(env).held([]):
        try:
            found = _learnt_from(env, layers)
        except Exception:  # It cannot be copied, or it takes no random actions.
            return
    if found:
        names = " or ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
        raise InputError(
            f"{names} changes {' and '.join(found)} by what it saw in earlier episodes. Evaluation "
            "and a resumed run would start without that. If it is a normaliser, let it follow "
            "protocols.RunningStatistics, or use normalize=true or normalize_rewards instead. If "
            "it is only for training, leave it out of eval.env.wrappers. If it is meant to start "
            "afresh, give it the attribute learns_from = []."
        )


def _is_unknown(place: Place) -> bool:
    kind = type(place.layer)
    is_declared = "learns_from" in (*dir(kind), *vars(place.layer)) or keeper_at(place)
    return not is_declared and kind.__module__.partition(".")[0] not in _KNOWN


def _learnt_from(env: object, layers: Sequence[object]) -> list[Learnt]:
    """Two pasts of one length leave a wrapper's counters and its own generator alike."""
    every = [place.layer for chain in chains(env) for place in chain]
    inner = [vars(layer).get(name) for layer in layers for name in ("env", "_parent")]

    def copied(attributes: Attributes) -> Attributes:
        return copy.deepcopy(attributes, {id(x): x for x in (*every, *inner)})

    def played(attributes: Attributes, seed: int) -> tuple[Shown, Attributes]:
        _set(layers, copied(attributes))
        with preserved_random_state():
            return _play(env, seed), copied([vars(layer) for layer in layers])

    originals = [dict(vars(layer)) for layer in layers]
    try:
        this, that = (played(originals, seed)[1] for seed in (1, 2))
        first, other, again = (played(past, 0)[0] for past in (this, that, this))
    finally:
        _set(layers, originals)
    return [x for x in first if _equal(first[x], again[x]) and not _equal(first[x], other[x])]


def _set(layers: Sequence[object], attributes: Attributes) -> None:
    for layer, own in zip(layers, attributes, strict=True):
        vars(layer).clear()
        vars(layer).update(own)


def _play(env: object, seed: int) -> Shown:
    if isinstance(env, EnvBase):
        env.set_seed(seed)
        torch.manual_seed(seed)
        steps = env.rollout(_STEPS).cpu()
        keys: dict[Learnt, list[Key]] = {
            "observations": env.observation_keys,
            "rewards": env.reward_keys,
        }
        return {x: [steps["next"][key].numpy() for key in each] for x, each in keys.items()}
    assert isinstance(env, gym.Env | VectorEnv)
    (actions := copy.deepcopy(env.action_space)).seed(seed)
    observations, rewards = [*leaves_of(copy.deepcopy(env.reset(seed=seed)[0])).values()], []
    for _ in range(_STEPS):
        observation, reward, *ends = copy.deepcopy(env.step(actions.sample())[:4])
        observations += leaves_of(observation).values()
        rewards.append(reward)
        if np.any(ends):
            break
    return {"observations": observations, "rewards": rewards}


def _equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))
