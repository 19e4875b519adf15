"""DrQ-v2's update on stacks of three 84 x 84 frames, against the same networks in plain torch.

    python benchmarks/pixels.py --batch 256 --repeats 7

Each update has both losses, both Adam steps and the targets' move. The plain version runs the trunk
twice, as the paper does, and shifts by padding and interpolating, as the paper describes.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from trl_components import assembly, modules, objectives
from trl_components.settings import DrQV2Settings
from trl_components.settings.loading import load_settings

SHAPE, ACTIONS, FEATURES = (3, 84, 84, 3), 6, 32 * 35 * 35


def ours(batch: TensorDict, **settings: object) -> Callable[[], object]:
    cfg = load_settings(DrQV2Settings, {"device": "cpu", "batch_size": len(batch), **settings})
    encoder = assembly.build_encoder(cfg, Box(0, 255, SHAPE, np.uint8))
    actions = Box(-1, 1, (ACTIONS,))
    actor = modules.DeterministicActor(encoder, actions, hidden=cfg.hidden)
    critics = modules.CriticEnsemble(encoder.sibling(), actions, hidden=cfg.hidden)
    learner = assembly.build_learner(cfg, objectives.DrQV2Loss(actor, critics))
    return lambda: learner.update(batch)


def plain(batch: TensorDict) -> Callable[[], object]:
    def neck() -> nn.Module:
        return nn.Sequential(nn.Linear(FEATURES, 50), nn.LayerNorm(50), nn.Tanh())

    convs = [nn.Conv2d(9, 32, 3, 2), *(nn.Conv2d(32, 32, 3) for _ in range(3))]
    trunk = nn.Sequential(*(x for conv in convs for x in (conv, nn.ReLU())), nn.Flatten())
    mlp = modules.PlainBackbone([1024, 1024])
    actor = nn.Sequential(neck(), mlp(50, ACTIONS), nn.Tanh())
    critics = nn.ModuleList([neck(), mlp(50 + ACTIONS, 1), mlp(50 + ACTIONS, 1)])
    targets = copy.deepcopy(critics).requires_grad_(False)
    valuing = torch.optim.Adam([*trunk.parameters(), *critics.parameters()], 1e-4)
    acting = torch.optim.Adam(actor.parameters(), 1e-4)
    now, after = (x["pixels"].movedim(-1, 2).flatten(1, 2) for x in (batch, batch["next"]))
    centres = (torch.arange(84) + 0.5) * 2 / 92 - 1
    grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)

    def seen(images: Tensor) -> Tensor:
        padded = nn.functional.pad(images.float(), (4, 4, 4, 4), "replicate")
        moved = grid + torch.randint(9, (len(images), 1, 1, 2)) * 2 / 92
        return trunk(nn.functional.grid_sample(padded, moved, align_corners=False) / 255 - 0.5)

    def values(networks: nn.ModuleList, features: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([networks[0](features), action], -1)
        return torch.stack([networks[1](x), networks[2](x)])

    def noisy(features: Tensor) -> Tensor:
        action = actor(features) + torch.randn(len(features), ACTIONS).clamp(-0.3, 0.3)
        return action + (action.clamp(-1, 1) - action).detach()

    def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()

    def update() -> None:
        features = seen(now)
        with torch.no_grad():
            following = seen(after)
            y = batch["next", "reward"] + 0.97 * values(targets, following, noisy(following)).amin(
                0
            )
        step(valuing, (values(critics, features, batch["action"]) - y).square().sum(0).mean())
        features = features.detach()
        step(acting, -values(critics, features, noisy(features)).amin(0).mean())
        for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
            target.lerp_(source.detach(), 0.01)

    return update


def transitions(rows: int) -> TensorDict:
    now, after = torch.randint(256, (2, rows, *SHAPE), dtype=torch.uint8)
    ends = torch.zeros(rows, 1, dtype=torch.bool)
    following = {"pixels": after, "reward": torch.rand(rows, 1), "terminated": ends}
    return TensorDict(
        {"pixels": now, "action": torch.rand(rows, ACTIONS), "next": following}, [rows]
    )


def seconds(update: Callable[[], object]) -> float:
    start = time.perf_counter()
    update()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", help="also time the compiled update in this")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    batch = transitions(options.batch)
    updates = {
        "plain torch": plain(batch),
        "ours, eager": ours(batch, compile=False, precision="float32"),
        "ours, compiled": ours(batch, compile=True, precision="float32"),
    }
    if precision := options.precision:
        updates[f"ours, compiled, {precision}"] = ours(batch, compile=True, precision=precision)
    rounds = [list(map(seconds, updates.values())) for _ in range(3 + options.repeats)]
    times = np.array(rounds[3:])
    for name, own in zip(updates, times.T, strict=True):
        ratio = statistics.median(times[:, 0] / own)
        print(f"{name}: {statistics.median(own):.3f} s an update, {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
