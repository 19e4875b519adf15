"""Steps per second of `GymCollector`, of a bare Gymnasium loop and of TorchRL's collector.

    python benchmarks/collector.py

All play Pendulum-v1 with one 2 x 256 network. The collectors gather 1,000 steps at a time.
"""

import argparse
import sys
from collections.abc import Callable

import gymnasium as gym
import timing
import torch
from tensordict.nn import TensorDictModule
from torch import nn

ENV, STEPS = "Pendulum-v1", 8_000


def bare(net: nn.Module, count: int) -> Callable[[], None]:
    """It stores nothing."""
    env = gym.make(ENV) if count == 1 else gym.make_vec(ENV, count, vectorization_mode="sync")

    @torch.no_grad()
    def play() -> None:
        observation, _ = env.reset()
        for _ in range(STEPS // count):
            observation, _, ended, cut, _ = env.step(net(torch.from_numpy(observation)).numpy())
            if count == 1 and (ended or cut):
                observation, _ = env.reset()

    return play


def collecting(name: str, net: nn.Module, count: int) -> Callable[[], object]:
    policy = TensorDictModule(net, ["observation"], ["action"])
    if name == "ours":
        from trl_components.collectors import GymCollector

        collector = GymCollector(ENV, policy, frames_per_batch=1_000, num_envs=count)
    else:
        from torchrl.collectors import Collector
        from torchrl.envs import GymEnv, SerialEnv

        env = GymEnv(ENV) if count == 1 else SerialEnv(count, lambda: GymEnv(ENV))
        collector = Collector(env, policy, frames_per_batch=1_000)
    workspaces = iter(collector)
    return lambda: [next(workspaces) for _ in range(STEPS // 1_000)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--num-envs", type=int, default=1)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        layers = nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
        work = nn.Sequential(*layers, nn.Tanh()), options.num_envs
        play = bare(*work) if options.worker == "bare" else collecting(options.worker, *work)
        timing.serve(lambda: timing.rate(play, STEPS))
    else:
        print(f"{options.num_envs} environments; {timing.machine()}")
        timing.compare(
            {name: [*sys.argv, "--worker", name] for name in ("ours", "bare", "torchrl")}, 15
        )
