"""Making an environment from its id, with errors that name the fix."""

import contextlib
import importlib
import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from trl_components.envs import games
from trl_components.envs.actions import Bounds, with_actions
from trl_components.envs.batched import mjlab
from trl_components.envs.batched.interfaces import Batch, as_batch
from trl_components.envs.batched.lending import close
from trl_components.envs.mujoco_views import with_own_view
from trl_components.envs.pixels import Camera, Rendered, StackedFrames
from trl_components.envs.time_limits import (
    LIMIT,
    limited,
    limited_batch,
    offering_limit,
    passing_limit,
)
from trl_components.errors import InputError, import_extra, missing_extra, suggest
from trl_components.graphs.internals import tree_map_only
from trl_components.process import importing
from trl_components.process.seeding import preserved_random_state
from trl_components.spaces import ACTION_MASK

gym.register(
    "trl/LanguageReach-v0", "trl_components.envs.toys.reach:LanguageReach", max_episode_steps=20
)
gym.register("trl/Pendulums-v0", vector_entry_point="trl_components.envs.toys.pendulums:Pendulums")
gym.register("trl/BitFlip-v0", "trl_components.envs.toys.bit_flip:BitFlip")
gym.register("trl/Catch-v0", "trl_components.envs.toys.catch:Catch")

# (ids, the module that registers them, the extra that installs it)
_FAMILIES = [
    (r"ALE/|\w+NoFrameskip-v", "ale_py", "atari"),
    (r"MinAtar/", "minatar.gym", "minatar"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    (r"Fetch|Hand[A-Z]|Adroit|PointMaze|AntMaze|FrankaKitchen", "gymnasium_robotics", "robotics"),
    (r"Panda(?!NL)\w+-v3", "panda_gym", "panda"),
    (r"dm_control/", "shimmy", "dm_control"),
    (r"parking-|highway-|merge-v|roundabout-v|intersection-v|racetrack-", "highway_env", "highway"),
    (r"popgym-", "popgym", "popgym"),
]


def make_env(env_id: str, **kwargs: Any) -> Any:
    """`gymnasium.make`, which also takes `module:Name-v0`, `module:Class` and `module:function`.

    It imports the package behind a well-known id. An Atari game comes prepared as for Rainbow,
    without sticky actions unless `repeat_action_probability` is given. Gymnasium's checker is off
    by default, since collectors check every step themselves.
    """
    name, made = env_id.rpartition(":")[2], _imported(env_id)
    with _explaining(env_id, kwargs):
        # Gymnasium would refuse one of TorchRL's environments, which a function may return too.
        is_other = isinstance(made, type) and not issubclass(made, gym.Env | gym.vector.VectorEnv)
        if (is_other or inspect.isfunction(made)) and name not in gym.registry:
            return _called(made, own_copy(kwargs))
        atari = is_atari(name) and kwargs.get("obs_type") != "ram"
        usual = {"disable_env_checker": True, **(games.ATARI_DEFAULTS if atari else {})}
        # A copy, since an environment may change what it is given.
        env = gym.make(_found(env_id, made, kwargs.get(LIMIT)), **{**usual, **own_copy(kwargs)})
        if (batch := as_batch(env)) is not None:
            return batch
        if atari:
            return games.prepare_atari(env)
        return games.FreshMinAtar(env) if name.startswith("MinAtar/") else with_own_view(env)


def _called(make: Callable[..., object], kwargs: Mapping[str, Any]) -> gym.Env | Batch:
    env, is_taken = offering_limit(make, kwargs)
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError("it gives a VectorEnv, so set env.native_vector=true.")
    if (batch := as_batch(env)) is not None:
        return limited_batch(batch, kwargs.get(LIMIT), is_taken)
    if not isinstance(env, gym.Env):
        raise TypeError(f"it gives a {type(env).__name__}, which is no environment.")
    return limited(with_own_view(env), kwargs.get(LIMIT))


def make_native_vector(env_id: str, num_envs: int, **kwargs: Any) -> Batch:
    """The environment's own batch of `num_envs`. An Atari game plays as `make_env`'s does."""
    made, atari = _imported(env_id, is_vector=True), is_atari(env_id)
    with _explaining(env_id, kwargs):
        make, usual = _vector_entry(env_id, made)
        usual |= games.ATARI_VECTOR_DEFAULTS if atari else {}
        # Not through gym.make_vec, which refuses some ids and overwrites what is called `spec`.
        given = {**usual, "num_envs": num_envs, **own_copy(kwargs)}
        env, is_taken = offering_limit(make, given)
        if (batch := as_batch(env)) is None:
            raise TypeError(f"it gives a {type(env).__name__}, so set env.native_vector=false.")
        limit = given.get(LIMIT)
        return games.AtariVector(batch) if atari else limited_batch(batch, limit, is_taken)


def make_mjlab(
    env_id: str, num_envs: int, device: str, finds_bounds: bool, /, **kwargs: Any
) -> Batch:
    with _explaining(env_id, kwargs):
        options = {"num_envs": num_envs, "device": device, **own_copy(kwargs)}
        return mjlab.make_task(env_id.removeprefix("mjlab/"), finds_bounds, **options)


def _vector_entry(env_id: str, made: Any) -> tuple[Callable[..., object], dict[str, Any]]:
    """What makes the batch, and the arguments that are registered for it."""
    name = env_id.rpartition(":")[2]
    if name not in gym.registry and callable(made):
        is_single = isinstance(made, type) and issubclass(made, gym.Env)
        if is_single and "num_envs" not in inspect.signature(made).parameters:
            raise InputError(f"{env_id} is not a VectorEnv, so set env.native_vector=false.")
        return made, {}
    spec = gym.spec(name)
    if (entry := spec.vector_entry_point) is None:
        raise InputError(
            f"{env_id} has no vector entry point. Set env.native_vector=false, or name a function "
            "that takes num_envs and gives the batch."
        )
    limit = {LIMIT: spec.max_episode_steps} if spec.max_episode_steps else {}
    return entry if callable(entry) else load_env_creator(entry), limit | own_copy(spec.kwargs)


def wrapped(
    make: Callable[..., Any],
    bounds: Bounds | None,
    repeat: int,
    camera: Camera,
    wrappers: Sequence[tuple[str, Mapping[str, Any]]],
    frames: int,
    /,
    **options: Any,
) -> Any:
    """What `make` gives, changed in the order of these arguments."""
    env, is_rendered = camera.open(make, **options)
    try:
        if bounds is not None or repeat > 1:
            env = with_actions(env, bounds, repeat)
        if is_rendered:
            env = Rendered(env, camera.size)
        for name, arguments in wrappers:
            had_mask, env = _shows_mask(env), _wrap(env, name, arguments)
            if had_mask and not _shows_mask(env):
                warnings.warn(
                    f"{name} takes {ACTION_MASK} out of the observation. Unless info has the mask, "
                    "illegal moves may be played.",
                    stacklevel=2,
                )
        if frames > 1:
            env = StackedFrames(env, frames)
    except Exception:
        close(env)
        raise
    return env


def _shows_mask(env: object) -> bool:
    space = getattr(env, "observation_space", None)
    return isinstance(space, gym.spaces.Dict) and ACTION_MASK in space.spaces


def _wrap(env: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    try:
        with preserved_random_state():
            wrapper: Any = importing.resolve(name)
    except importing.NotFoundError as error:
        raise InputError(f"There is no wrapper {name!r}. {error}") from error
    try:
        return wrapper(env, **own_copy(arguments))
    except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
        raise InputError(f"Cannot apply {name} with the arguments {arguments}: {error}") from error


def own_copy(value: Any) -> Any:
    """New dicts, lists and arrays. Any other object, such as a connection, is passed as it is."""
    return tree_map_only(np.ndarray, np.copy, value)


@preserved_random_state()  # A module may seed the generators, and only its first import would.
def _imported(env_id: str, is_vector: bool = False) -> Any:
    """Import what the id needs, and return what it names in its module, if anything.

    This comes before `_explaining`, so that an error inside a module keeps its traceback.
    """
    module, _, name = env_id.rpartition(":")
    if module.endswith(".py") or "/" in module:
        dotted = module.removesuffix(".py").strip("./").replace("/", ".")
        raise InputError(f"An environment is named by its module, not its file: {dotted}:{name}.")
    try:
        made = getattr(importing.import_module(module), name, None) if module else None
        _register(env_id, name)
        spec = gym.registry.get(name)
        entry = spec and (spec.vector_entry_point if is_vector else spec.entry_point)
        # Gymnasium's own modules say which of its extras they lack.
        if isinstance(entry, str) and not entry.startswith("gymnasium."):
            importing.import_module(entry.partition(":")[0])
    except (importing.NotFoundError, gym.error.DependencyNotInstalled) as error:
        raise InputError(f"Cannot make {env_id!r}: {error}") from error
    return made


def _found(env_id: str, made: Any, limit: int | None) -> EnvSpec | str:
    """The specification of what the id names, or else the id, for Gymnasium to look up."""
    name = env_id.rpartition(":")[2]
    if name in gym.registry and limit is not None:
        return passing_limit(gym.registry[name], limit)
    if name in gym.registry or not callable(made):
        return env_id
    if isinstance(made, type) and issubclass(made, gym.vector.VectorEnv):
        raise InputError(f"{env_id} is a VectorEnv, so set env.native_vector=true.")
    return passing_limit(EnvSpec(name, entry_point=made), limit)


@contextlib.contextmanager
def _explaining(env_id: str, kwargs: Mapping[str, Any]) -> Iterator[None]:
    name = env_id.rpartition(":")[2]
    try:
        yield
    except InputError:
        raise
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        hint = suggest(name, gym.registry)
        hint = hint or " For your own, write module:Class, or module:Name-v0 if it is registered."
        raise InputError(f"There is no environment {env_id!r}.{hint}") from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if isinstance(error, ImportError) and not _is_gymnasiums(error):
            raise
        if re.search(r"MuJoCo is not installed|gymnasium\.envs\.mujoco", str(error)):
            raise missing_extra(env_id, "mujoco") from error
        raise InputError(f"Cannot make {env_id!r}: {error}") from error
    except (gym.error.Error, TypeError, ValueError) as error:
        raise InputError(f"Cannot make {env_id!r} with the arguments {kwargs}: {error}") from error


def _is_gymnasiums(error: ImportError) -> bool:
    """Whether Gymnasium raised it, or asked for the import that did."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    last = [x for x in files if x != importlib.__file__ and not x.startswith("<frozen")][-1]
    return Path(last).is_relative_to(Path(gym.__file__).parent)


def is_atari(env_id: str) -> bool:
    return re.match(_FAMILIES[0][0], env_id.rpartition(":")[2]) is not None


def _register(env_id: str, name: str) -> None:
    if name.startswith("PandaNL"):
        # lanro-gym calls this function, which Gymnasium has removed.
        vars(gym.logger).setdefault("set_level", lambda level: None)
        try:
            importlib.import_module("lanro_gym")
        except ModuleNotFoundError as error:
            raise InputError(
                f"{env_id} needs lanro-gym, whose own requirements would downgrade Gymnasium "
                f"({error}). Run:\n  pip install pybullet && pip install --no-deps lanro-gym"
            ) from error
    if name in gym.registry or (":" in env_id and "MinAtar/" not in name):
        return
    for pattern, module, extra in _FAMILIES:
        if re.match(pattern, name):
            if extra == "dm_control":  # Without it, Shimmy would register nothing, in silence.
                import_extra("dm_control", env_id, extra)
            with warnings.catch_warnings():  # dm_control turns on all deprecations.
                imported = import_extra(module, env_id, extra)
            if extra == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
                imported.register_envs()
