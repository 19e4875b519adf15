"""Filming a policy."""

from collections.abc import Callable
from pathlib import Path

import gymnasium as gym

from trl_components.envs.pixels import rendered_frame
from trl_components.envs.statistics.normalizers import Normalizers, holding
from trl_components.envs.statistics.records import carried_by
from trl_components.errors import InputError, import_extra
from trl_components.process.seeding import derive_seed
from trl_components.runs.files.formats import atomic
from trl_components.runs.policies.policy import Policy
from trl_components.spaces import ACTION_MASK

MAX_FRAMES = 2_000


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"A video must be a .gif or an .mp4 file, not {path.name!r}.")
    import_extra("imageio" if path.suffix.lower() == ".gif" else "imageio_ffmpeg", "Video", "video")


def record_video(make: Callable[..., gym.Env], policy: Policy, path: Path, seed: int) -> int:
    """Film the first evaluation episode, up to `MAX_FRAMES`. Returns the number of frames."""
    imageio = import_extra("imageio.v2", "Video", "video")
    path.parent.mkdir(parents=True, exist_ok=True)
    env = make(render_mode="rgb_array")
    with env, holding(Normalizers(env), carried_by(policy)), atomic(path) as partial:
        fps = env.metadata.get("render_fps") or 30
        gif = path.suffix.lower() == ".gif"
        # Players slow down GIF frames shorter than 20 ms.
        options = {"duration": max(20, 1000 / fps), "loop": 0} if gif else {"fps": fps}
        observation, info = env.reset(seed=derive_seed(seed, 0))
        frames, done = 0, False
        with imageio.get_writer(partial, **options) as writer:
            while not done and frames < MAX_FRAMES:
                writer.append_data(rendered_frame(env))
                mask = info.get(ACTION_MASK) if policy.entries[-1].kind == "info_mask" else None
                action = policy.act(observation, action_mask=mask)
                observation, _, terminated, truncated, info = env.step(action)
                frames, done = frames + 1, terminated or truncated
    return frames
