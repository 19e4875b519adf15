"""Observing what an environment renders, and stacking frames."""

import collections
import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from trl_components.envs.batched.lending import close
from trl_components.envs.mujoco_views import follow_body
from trl_components.errors import InputError, brief, missing_extra
from trl_components.protocols import Scaling
from trl_components.spaces import ACTION_MASK, INSTRUCTION, Key, Path, observation_entries


def rendered_frame(env: gym.Env) -> np.ndarray:
    """[H, W, 3] bytes."""
    try:
        frame: Any = env.render()
    except gym.error.DependencyNotInstalled as error:
        raise missing_extra("Rendering", "video") from error
    except Exception as error:
        raise InputError(
            f"The environment cannot render ({error!r}). For MuJoCo without a display, set "
            "MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        ) from error
    if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
        raise InputError("The environment gives no picture in render_mode='rgb_array'.")
    frame = np.atleast_3d(frame)
    if frame.shape[-1] not in (1, 3, 4):
        raise InputError(f"A rendered picture has its colours last, and this is {frame.shape}.")
    if frame.dtype.kind in "fb":
        if frame.max() > 1.5:
            raise InputError(
                f"A rendered picture of floats lies from 0 to 1, and this has {frame.max():g}. "
                "Render it as uint8."
            )
        frame = 255 * frame.clip(0, 1)
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).astype(np.uint8, order="C")


class Camera(NamedTuple):
    """How an environment comes to show its pictures."""

    is_on: bool | Literal["auto"]
    size: int
    options: Mapping[str, object]
    is_aimed: bool
    """Whether the user has said where it looks."""

    @classmethod
    def of(
        cls, env_id: str, kwargs: Mapping[str, Any], is_on: bool | Literal["auto"], size: int
    ) -> Self:
        """DeepMind Control renders at that size, from the camera that published results use."""
        options: dict[str, object] = {"render_mode": "rgb_array"}
        if "dm_control/" in env_id:
            usual = {"height": size, "width": size, "camera_id": 2 * ("quadruped" in env_id)}
            options["render_kwargs"] = {**usual, **kwargs.get("render_kwargs", {})}
        is_aimed = not kwargs.keys().isdisjoint(
            {"camera_id", "camera_name", "default_camera_config"}
        )
        return cls(is_on, size, options, is_aimed)

    def open(self, make: Callable[..., Any], **options: object) -> tuple[Any, bool]:
        """The environment, and whether it is to be observed through `Rendered`."""
        if self.is_on is not True:
            env = make(**options)
            if not (self.is_on and isinstance(env, gym.Env)) or _images(env.observation_space):
                return env, False
            close(env)
        env = make(**{**self.options, **options})
        if isinstance(env, gym.Env) and not self.is_aimed:
            follow_body(env)
        return env, True


class Rendered(gym.ObservationWrapper):
    """The picture takes the place of the observation, but for instructions and an action mask."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(_single(env, "env.pixels=false"))
        old, picture = env.observation_space, spaces.Box(0, 255, (size, size, 3), np.uint8)
        told = [
            x.path for x in observation_entries(old) if x.kind == "text" or x.key == INSTRUCTION
        ]
        is_masked = isinstance(old, spaces.Dict) and ACTION_MASK in old.spaces
        paths = [*told, *[(ACTION_MASK,)] * is_masked]
        self._size, self._kept = size, {"_".join(map(str, x)) or INSTRUCTION: x for x in paths}
        kept = {name: _at(old, path) for name, path in self._kept.items()}
        self.observation_space = spaces.Dict({**kept, "pixels": picture}) if kept else picture

    def observation(self, observation: Any) -> Any:
        frame = rendered_frame(self.env)
        if frame.shape[:2] != (self._size, self._size):
            planes = torch.from_numpy(frame).movedim(-1, 0)[None]
            resized = torch.nn.functional.interpolate(
                planes, self._size, mode="bilinear", antialias=True
            )
            frame = resized[0].movedim(0, -1).numpy()
        kept = {name: _at(observation, path) for name, path in self._kept.items()}
        return {**kept, "pixels": frame} if kept else frame


class StackedFrames(gym.ObservationWrapper):
    """Each image gets a first axis of its latest frames. An episode's first one fills it."""

    def __init__(self, env: gym.Env, stack_size: int) -> None:
        super().__init__(_single(env, "env.frames=1"))
        if env.has_wrapper_attr("stack_size"):
            raise InputError("This environment stacks its frames already. Set env.frames=1.")
        space, self.stack_size = env.observation_space, stack_size
        self._latest = {x: collections.deque[np.ndarray](maxlen=stack_size) for x in _images(space)}
        if not self._latest:
            raise InputError(
                f"env.frames stacks images, and {brief(space)} has none. Set env.pixels=true, or "
                "use gymnasium.wrappers:FrameStackObservation."
            )
        for path in self._latest:
            space = _with(space, path, gym.vector.utils.batch_space(_at(space, path), stack_size))
        self.observation_space = space

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        for frames in self._latest.values():
            frames.clear()
        return super().reset(**options)

    def observation(self, observation: Any) -> Any:
        for path, frames in self._latest.items():
            frames.extend([np.array(_at(observation, path))] * (1 if frames else self.stack_size))
            observation = _with(observation, path, np.stack(frames))
        return observation

    def observation_scaling(self) -> dict[Key, Scaling]:
        return {}


def _single(env: object, way_out: str) -> gym.Env:
    if not isinstance(env, gym.Env):
        raise InputError(f"A batch of environments must prepare its own images. Set {way_out}.")
    return env


def _images(space: spaces.Space) -> list[Path]:
    """Grey ones too, which a stack turns into what networks read as an image."""
    return [
        x.path
        for x in observation_entries(space)
        if x.kind == "image"
        or (x.space.dtype == np.uint8 and len(x.space.shape) == 2 and x.path[:1] != (ACTION_MASK,))
    ]


def _at(tree: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, tree)


def _with(tree: Any, path: Path, leaf: object) -> Any:
    """A copy of an observation or of its space, with `leaf` at `path`."""
    if not path:
        return leaf
    if isinstance(tree, spaces.Dict | spaces.Tuple):
        changed = copy.copy(tree)
        changed.spaces = _with(tree.spaces, path, leaf)
        return changed
    parts: Any = copy.copy(tree) if isinstance(tree, Mapping) else list(tree)
    parts[path[0]] = _with(tree[path[0]], path[1:], leaf)
    return parts if isinstance(tree, Mapping) else tuple(parts)
