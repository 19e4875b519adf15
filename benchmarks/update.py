"""SAC updates per second, without an environment: eager, compiled and as CUDA graphs.

    python benchmarks/update.py [--device cuda]

17 observations, 6 actions, 2 x 256, batch 256. It also times TorchRL's own `SACLoss`, in its usual
loop and in our `Learner`. Neither MuJoCo nor another RL library is needed.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import Any

import timing
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import modules as stock_modules
from torchrl import objectives as stock

from trl_components.modules import CriticEnsemble, SquashedGaussianActor
from trl_components.objectives import SACLoss
from trl_components.training import Group, Learner

KEYS = ["loss_qvalue", "loss_actor", "loss_alpha"]


def stock_loss() -> stock.SACLoss:
    layers = {"num_cells": [256, 256], "activation_class": torch.nn.ReLU}
    net = torch.nn.Sequential(stock_modules.MLP(17, 12, **layers), NormalParamExtractor())
    actor = stock_modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=stock_modules.TanhNormal,
    )
    critic = stock_modules.ValueOperator(
        stock_modules.MLP(23, 1, **layers), ["observation", "action"]
    )
    return stock.SACLoss(actor, critic, target_entropy=-6, loss_function="l2")


def updater(mode: str, device: str) -> Callable[[TensorDict], Any]:
    spaces = Box(-1, 1, (17,)), Box(-1, 1, (6,))
    ours = SACLoss(SquashedGaussianActor(*spaces), CriticEnsemble(*spaces))
    loss = (stock_loss() if mode.startswith("torchrl") else ours).to(device)
    target = stock.SoftUpdate(loss, tau=0.005)
    if mode != "torchrl loop":
        graphs = "graph" in mode
        optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True, capturable=graphs)
        options = {"compile": "eager" not in mode, "cuda_graphs": graphs}
        return Learner(loss, {"all": Group(KEYS, optimizer)}, [target], **options).update
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)

    def usual(batch: TensorDict) -> None:
        optimizer.zero_grad()
        sum(loss(batch).select(*KEYS).values()).backward()
        optimizer.step()
        target.step()

    return usual


def serve(mode: str, device: str, count: int) -> None:
    flags = {name: torch.zeros(256, 1, dtype=torch.bool) for name in ("done", "terminated")}
    following = {"observation": torch.randn(256, 17), "reward": torch.randn(256, 1), **flags}
    root = {"observation": torch.randn(256, 17), "action": torch.rand(256, 6)}
    batch, update = TensorDict({**root, "next": following}, [256]).to(device), updater(mode, device)

    def work(updates: int) -> None:
        for _ in range(updates):
            update(batch.copy())
        if device != "cpu":
            torch.cuda.synchronize(device)

    work(20)
    timing.serve(lambda: timing.rate(lambda: work(count), count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        warnings.simplefilter("ignore")
        serve(options.worker, options.device, options.updates)
    else:
        modes = ["compiled", "eager", "torchrl in Learner", "torchrl loop"]
        modes += [] if options.device == "cpu" else ["compiled graph", "eager graph"]
        print(f"{options.device}; {timing.machine()}")
        timing.compare({mode: [*sys.argv, "--worker", mode] for mode in modes}, 7)
