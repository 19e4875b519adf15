"""Gymnasium's MuJoCo tasks, made to show the same picture in every instance."""

from typing import Any

import gymnasium as gym
import numpy as np


def with_own_view(env: gym.Env) -> gym.Env:
    """Any other environment, and one that draws no arrays, is left as it is."""
    draws = hasattr(env.unwrapped, "mujoco_renderer") and env.render_mode not in (None, "human")
    return _OwnView(env) if draws else env


def follow_body(env: gym.Env) -> None:
    """Use the model's camera `track`, if it has one. A runner soon leaves the free camera."""
    if (renderer := getattr(env.unwrapped, "mujoco_renderer", None)) is not None:
        import mujoco

        found = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        renderer.camera_id = found if renderer.camera_id < 0 else renderer.camera_id


class _OwnView(gym.Wrapper):
    """Gymnasium makes an instance's OpenGL context current only once, so a second instance turns
    the first one's pictures black. It also aims the free camera at whatever state it first draws.
    """

    def __init__(self, env: gym.Env) -> None:
        import mujoco

        super().__init__(env)
        self._renderer = renderer = env.get_wrapper_attr("mujoco_renderer")
        mujoco.mj_forward(renderer.model, at_rest := mujoco.MjData(renderer.model))
        centre = {"lookat": np.median(at_rest.geom_xpos, 0)}
        renderer.default_cam_config = centre | (renderer.default_cam_config or {})

    def _take_context(self) -> None:
        if self._renderer.viewer is not None:
            self._renderer.viewer.make_context_current()

    def reset(self, **options: Any) -> Any:
        self._take_context()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        self._take_context()
        return self.env.step(action)

    def render(self) -> Any:
        self._take_context()
        return self.env.render()

    def close(self) -> None:
        """Left to the garbage collector, its buffers would be freed in another's context."""
        self._take_context()
        if self._renderer.viewer is not None:
            self._renderer.viewer.con.free()
        self.env.close()
        self._renderer.viewer = None
