"""The wrappers and transforms around an environment, and what each does to observations."""

import copy
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from torchrl.envs import (
    ClipTransform,
    Compose,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)

from trl_components.envs.statistics.records import Path, Scalings, by_path, path_in_observation
from trl_components.graphs.internals import tree_map_only
from trl_components.process.seeding import preserved_random_state
from trl_components.protocols import ScalesObservations, Scaling
from trl_components.tensordicts import path_of

_PLAYING = ("step", "reset", "observation", "observations")
_PLAYING += ("_step", "_reset", "_call", "_apply_transform")  # type: ignore[assignment]
# By name, since importing some of Gymnasium's needs further packages.
_PASS_OBSERVATIONS_ON = """
    Wrapper ActionWrapper RewardWrapper VectorWrapper VectorActionWrapper VectorRewardWrapper
    TimeLimit OrderEnforcing PassiveEnvChecker Autoreset RecordEpisodeStatistics RecordVideo
    RenderCollection HumanRendering StickyAction RepeatAction ArrayConversion DictInfoToList
    StepCounter InitTracker TrajCounter TensorDictPrimer DoubleToFloat DeviceCastTransform
    FiniteTensorDictCheck RemoveEmptySpecs SelectTransform ExcludeTransform ActionMask
"""
_FAR = 1e30


class Place(NamedTuple):
    layer: Any
    """A wrapper, a transform, or the environment inside them all."""
    env: TransformedEnv | None = None
    """The environment of a transform."""


def chains(env: object) -> list[list[Place]]:
    """The layers around each copy that this process can reach, the outermost first."""
    own: list[Place] = []
    while True:
        if isinstance(env, TransformedEnv):
            own += [Place(x, env) for x in _in_order(env.transform)][::-1]
            env = env.base_env
        elif isinstance(env, GymWrapper):
            env = env._env
        elif isinstance(env, gym.Wrapper | VectorWrapper):
            own.append(Place(env))
            env = env.env
        else:
            break
    if isinstance(env, SerialEnv) and env.is_closed:
        env.start()
    if isinstance(env, SerialEnv | SyncVectorEnv):
        copies = env._envs if isinstance(env, SerialEnv) else env.envs
        return [own + chain for each in copies for chain in chains(each)]
    return [[*own, Place(env)]]


def _in_order(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for inner in transform.transforms:
            yield from _in_order(inner)
    else:
        yield transform


def learns_in_workers(env: object) -> bool:
    """Whether the processes of another library's batch hold statistics."""
    if isinstance(env, AsyncVectorEnv):
        names = ("update_running_mean", "load_statistics")
        return any(any(env.call("has_wrapper_attr", name)) for name in names)
    if not isinstance(env, ParallelEnv):
        return False
    first, *others = env.state_dict().values()
    # ObservationNorm's constants are safe unless each worker has measured its own.
    constants = [name for name in first if name.rpartition(".")[2] == "loc"]
    differ = any(not first[name].equal(other[name]) for name in constants for other in others)
    return differ or any(name.rpartition(".")[2] == "_extra_state" for name in first)


def behaves_as(layer: object, kind: type) -> bool:
    """Whether it is one of that class, or of a subclass that plays no differently."""
    return isinstance(layer, kind) and all(
        getattr(type(layer), name, None) is getattr(kind, name, None) for name in _PLAYING
    )


def leaves_of(observation: object, path: tuple = ()) -> dict[Path, Any]:
    if not isinstance(observation, Mapping | tuple):
        return {path_in_observation(path): observation}
    items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    return {k: x for name, inner in items for k, x in leaves_of(inner, (*path, name)).items()}


def effect_of(layer: object, scaled: Collection[Path]) -> Scalings | None:
    """What a layer without statistics does to the entries `scaled`. None if that is not known."""
    if isinstance(layer, ScalesObservations):
        return by_path(layer.observation_scaling())
    for kind in type(layer).__mro__:
        is_stock = kind.__module__.partition(".")[0] in ("gymnasium", "torchrl")
        if is_stock and kind.__name__ in _PASS_OBSERVATIONS_ON.split() and behaves_as(layer, kind):
            return {}
    if isinstance(layer, Transform):
        return _of_transform(layer, scaled)
    for kind in (gym.ObservationWrapper, gym.vector.VectorObservationWrapper):
        if isinstance(layer, kind) and all(
            getattr(type(layer), name) is getattr(kind, name) for name in ("step", "reset")
        ):
            return _as_clipping(layer)
    return None


def _of_transform(layer: Transform, scaled: Collection[Path]) -> Scalings | None:
    reads, writes = ([path_of(key) for key in x or ()] for x in (layer.in_keys, layer.out_keys))
    if behaves_as(layer, ClipTransform) and reads == writes:
        bounds = {"low": layer.low, "high": layer.high}
        clip = Scaling(**{name: x for name, x in bounds.items() if x is not None})
        return {path: clip for path in reads if path in scaled}
    if not (reads or writes or layer.in_keys_inv):
        return None
    touches = any(path[: len(key)] == key for key in reads + writes for path in scaled)
    return None if touches else {}


def _as_clipping(wrapper: Any) -> Scalings | None:
    """The bounds, if a copy of the wrapper does nothing but clip, at every scale."""
    is_vector, random = isinstance(wrapper, VectorEnv), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"), preserved_random_state():
        try:
            (space := copy.deepcopy(wrapper.env.observation_space)).seed(0)
            twin = copy.deepcopy(wrapper, {id(x.layer): None for x in chains(wrapper.env)[0]})

            def tried(draw: Any) -> tuple[dict[Path, Any], dict[Path, Any]]:
                def drawn(x: np.ndarray) -> np.ndarray:
                    return np.full_like(x, draw(x.shape)) if x.dtype.kind == "f" else x

                given = tree_map_only(np.ndarray, drawn, space.sample())
                call = twin.observations if is_vector else twin.observation
                return leaves_of(given), leaves_of(call(copy.deepcopy(given)))

            (given, lowest), (_, highest) = tried(lambda _: -_FAR), tried(lambda _: _FAR)
            if lowest.keys() != given.keys():
                return None
            found: Scalings = {}
            for path in (path for path, x in given.items() if np.asarray(x).dtype.kind == "f"):
                low, high = (
                    np.array(x[path][0] if is_vector else x[path]) for x in (lowest, highest)
                )
                low[low < -_FAR / 2], high[high > _FAR / 2] = -np.inf, np.inf
                if np.isfinite([low, high]).any():
                    found[path] = Scaling(low=low, high=high)
            for scale in np.logspace(-3, 6, 28):
                given, result = tried(lambda shape, x=scale: x * random.standard_normal(shape))
                for path, x in given.items():
                    expected = np.clip(x, *found[path][2:]) if path in found else x
                    if not _agree(result[path], expected):
                        return None
        except Exception:  # It needs its environment, or real observations.
            return None
    return found


def _agree(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6, atol=0)
