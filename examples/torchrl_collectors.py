"""TorchRL's multi-process or Ray collector feeding our replay and Learner.

python torchrl_collectors.py processes
python torchrl_collectors.py ray          # needs Ray, which is started on this machine
"""

import contextlib
import functools
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import gymnasium as gym
import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymWrapper
from torchrl.objectives import SoftUpdate

from trl_components.data import ReplayBuffer
from trl_components.modules import CriticEnsemble, SquashedGaussianActor
from trl_components.objectives import SACLoss
from trl_components.training import Group, Learner


def torchrl_env(env_id: str) -> GymWrapper:
    return GymWrapper(gym.make(env_id))


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    """A Ray that is started inside stays on the loopback interface, and reports nothing."""
    # Even with its statistics off, Ray asks the clouds' metadata servers where it is running,
    # unless this file in the home folder tells it. It reads the file some time after it starts.
    home = Path(tempfile.mkdtemp(prefix="ray-home-"))
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    with (
        mock.patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()),
        # Ray reads the first variable when it is imported, which may have happened already.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def main(kind: str, env_id: str = "Pendulum-v1", frames: int = 10_000) -> torch.nn.Module:
    env = gym.make(env_id)
    spaces = env.observation_space, env.action_space
    actor = SquashedGaussianActor(*spaces, hidden=[64, 64])
    loss = SACLoss(actor, CriticEnsemble(*spaces, hidden=[64, 64]), alpha_init=0.1)
    group = Group(loss.out_keys, torch.optim.Adam(loss.parameters(), 3e-3))
    learner = Learner(loss, {"all": group}, [SoftUpdate(loss, tau=0.005)], total_updates=frames)
    replay = ReplayBuffer(frames, batch_size=128)

    workers = [functools.partial(torchrl_env, env_id)] * 2
    sizes = {"frames_per_batch": 100, "total_frames": frames}
    if kind == "ray":
        with local_ray():
            from torchrl.collectors.distributed import RayCollector

            collector = RayCollector(
                workers,
                actor,
                sync=True,
                ray_init_config={"address": "local", "num_cpus": 2, "include_dashboard": False},
                remote_configs={"num_cpus": 1, "num_gpus": 0},
                **sizes,
            )
    else:
        collector = MultiSyncCollector(workers, actor, **sizes)
    for workspace in collector:
        replay.extend(workspace)
        for batch in replay.batches(100):
            learner.update(batch)
        collector.update_policy_weights_()
        print(f"{len(replay)} steps, mean reward {workspace['next', 'reward'].mean():.2f}")
    collector.shutdown()
    return actor


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "processes")
