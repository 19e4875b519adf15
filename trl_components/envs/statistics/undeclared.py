"""Finding wrappers and transforms that learn from earlier episodes, and do not say so."""

import copy
import random
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from torchrl.envs import EnvBase

from trl_components.actions.masks import read_mask, rows_of
from trl_components.actions.moves import Moves
from trl_components.actions.space import ActionSpace
from trl_components.envs.statistics.keepers import held_by, keeper_at
from trl_components.envs.statistics.layers import Place, chains, leaves_of
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError
from trl_components.process.seeding import preserved_random_state
from trl_components.protocols import Learnt
from trl_components.spaces import ACTION_MASK, Key

_KNOWN = {"gymnasium", "torchrl", "trl_components", "torch", "tensordict", "numpy"}
_KNOWN |= sys.stdlib_module_names
_STEPS, _EPISODES = 64, 4

Attributes = list[dict[str, object]]
Shown = dict[Learnt, list[np.ndarray]]


def check_declared(env: object) -> None:
    """Refuse an environment whose wrappers make one episode depend on what another one held.

    It plays a few short episodes. Evaluation and a resume would start such a wrapper afresh.
    """
    places = []
    for *outer, innermost in chains(env):
        _check_innermost(innermost.layer, set())
        places += outer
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


def _check_innermost(env: object, seen: set[int]) -> None:
    """Refuse a normaliser in its attributes, as in a class that forwards to a simulator."""
    if id(env) in seen or _declares(env):
        return
    seen.add(id(env))
    for name, held in held_by(env).items():
        inner = chains(held) if isinstance(held, gym.Env | VectorEnv | EnvBase) else []
        keepers = filter(None, (keeper_at(place) for chain in inner for place in chain))
        if isinstance(held, RunningMeanStd) or not all(x.is_fixed for x in keepers):
            raise InputError(
                f"{type(env).__name__}.{name} keeps running statistics, which evaluation and a "
                "resumed run would start without. Make the class a Wrapper of what it holds, put "
                "the normaliser in env.wrappers, or use normalize=true. If they are meant to start "
                "afresh, give the class the attribute learns_from = []."
            )
        for chain in inner:
            _check_innermost(chain[-1].layer, seen)


def _declares(layer: object) -> bool:
    return "learns_from" in (*dir(type(layer)), *getattr(layer, "__dict__", ()))


def _is_unknown(place: Place) -> bool:
    """Whether it is the user's, or holds a callable object of the user's, and declares nothing."""
    layer, held, keeper = place.layer, vars(place.layer), keeper_at(place)
    if _declares(layer) or (keeper and keeper.is_whole):
        return False
    owners = [layer, *(getattr(x, "__self__", x) for x in held.values() if callable(x))]
    return any(type(x).__module__.partition(".")[0] not in _KNOWN for x in owners)


def _learnt_from(env: object, layers: Sequence[object]) -> list[Learnt]:
    """It compares one episode after two pasts, with the wrappers' counters and generators alike."""
    every = [place.layer for chain in chains(env) for place in chain]
    inner = [vars(layer).get(name) for layer in layers for name in ("env", "_parent")]

    def copied(attributes: Attributes) -> Attributes:
        kept: dict[int, Any] = {id(x): x for x in (*every, *inner)}
        copies = copy.deepcopy(attributes, kept)
        for each in kept.values():  # It now has every object that was copied.
            _rewind(each)
        return copies

    def played(attributes: Attributes, seeds: Sequence[int]) -> tuple[Shown, Attributes]:
        _set(layers, copied(attributes))
        with preserved_random_state():
            shown = [_play(env, seed) for seed in seeds]
        return shown[-1], copied([vars(layer) for layer in layers])

    originals = [dict(vars(layer)) for layer in layers]
    try:
        # The first seed is the same, for what a wrapper draws once.
        this, that = (played(originals, [1, *range(x, x + _EPISODES - 1)])[1] for x in (10, 20))
        for ours, theirs in zip(this, that, strict=True):
            theirs.update({name: x for name, x in ours.items() if isinstance(x, int)})
        first, other, again = (played(past, [0])[0] for past in (this, that, this))
    finally:
        _set(layers, originals)
    return [x for x in first if _equal(first[x], again[x]) and not _equal(first[x], other[x])]


def _rewind(generator: object) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(0).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(0)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(0)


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
    observation, info = env.reset(seed=seed)
    observations, rewards = [*leaves_of(copy.deepcopy(observation)).values()], []
    for _ in range(_STEPS):
        shown = observation if isinstance(observation, Mapping) else {}
        action = _random_action(env, actions, shown.get(ACTION_MASK, info.get(ACTION_MASK)))
        observation, reward, *ends, info = env.step(action)
        observation, reward = copy.deepcopy((observation, reward))
        observations += leaves_of(observation).values()
        rewards.append(reward)
        if np.any(ends):
            break
    return {"observations": observations, "rewards": rewards}


def _random_action(env: gym.Env | VectorEnv, actions: gym.Space, mask: object) -> object:
    if mask is None:
        return actions.sample()
    batch = (env.num_envs,) if isinstance(env, VectorEnv) else ()
    space = ActionSpace(getattr(env, "single_action_space" if batch else "action_space"))
    if not space.sizes:
        return actions.sample()
    try:
        flags = [read_mask(space, row) for row in (rows_of(mask, *batch) if batch else [mask])]
    except InputError:  # An entry of that name which is only an input.
        return actions.sample()
    drawn = Moves(space).random(actions.np_random, torch.from_numpy(np.array(flags)) != 0).numpy()
    return space.to_env(drawn if batch else drawn[0])


def _equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))
