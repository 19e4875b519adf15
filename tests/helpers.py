"""Batches, tiny runs and comparisons that many tests use."""

import json
import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from trl_components import cli
from trl_components.runs.files.metrics import parse_metrics
from trl_components.runs.files.trees import load_tree

TINY = "hidden=[16] batch_size=16 warmup_steps=50 total_steps=100 eval.episodes=1 eval.every=0"
TINY += " replay.capacity=300 device=cpu compile=false"
SMALL = "actor.hidden=[16] critic.hidden=[16]"
MODERN = "actor.backbone=batch_norm critic.backbone=batch_norm critic.head=categorical"
MODERN += " critic.atoms=21 unit_norm=true normalize_rewards=bounded"
LAMP = "env.id=tests.toys:Lamp env.pixel_size=16 images.neck=8"
PENDULUM_LOGS = f"data.source={Path(__file__).parent}/fixtures/format-2/steps.npz data.updates=5"


def box(size, bound=1.0):
    return spaces.Box(-bound, bound, (size,), np.float32)


def transitions(*shape, observations=3, actions=2, bound=1.0):
    terminated = torch.rand(*shape, 1) < 0.3
    following = {
        "observation": torch.randn(*shape, observations),
        "reward": torch.randn(*shape, 1),
        "terminated": terminated,
        "done": terminated | (torch.rand(*shape, 1) < 0.3),
    }
    action = bound * (2 * torch.rand(*shape, actions) - 1)
    root = {"observation": torch.randn(*shape, observations), "action": action}
    return TensorDict({**root, "next": following}, shape)


def episode(rewards, *, traj=0, end="truncated", start=0):
    """Steps whose observation counts up from `start`. `end` may be None, for an open episode."""
    count = len(rewards)
    steps = torch.arange(start, start + count, dtype=torch.float32)[:, None]
    last = (torch.arange(count) == count - 1)[:, None]
    following = {
        "observation": steps + 1,
        "reward": torch.tensor(rewards, dtype=torch.float32)[:, None],
        "terminated": last & (end == "terminated"),
        "truncated": last & (end == "truncated"),
        "done": last & (end is not None),
    }
    ids = {"traj_ids": torch.full((count,), traj)}
    return TensorDict({"observation": steps, "collector": ids, "next": following}, [count])


def reached(loss, module):
    """The names of the parameters of `module` that get a gradient other than zero."""
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {
        name for name, grad in zip(named, found, strict=True) if grad is not None and grad.any()
    }


def names_under(module, *prefixes):
    return {name for name, _ in module.named_parameters() if name.startswith(prefixes)}


def arguments(recipe, folder, settings=""):
    return [recipe, *TINY.split(), *settings.split(), f"run_dir={folder}"]


def train(recipe, folder, settings=""):
    cli.main(arguments(recipe, folder, settings))
    return summary(folder)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def refusal(capsys, argv, code=2):
    """What the command says as it refuses."""
    with pytest.raises(SystemExit) as stop:
        cli.main([str(argument) for argument in argv])
    message = capsys.readouterr().err
    assert stop.value.code == code, message
    assert "Traceback" not in message
    return message


def start_process(function, *args):
    """A new process, forked from one that has done the slow imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "trl_components.commands.recipe_run",
            "trl_components.methods.continual.sequence",
            "matplotlib.figure",
            "torch._dynamo",
        ]
    )
    process = context.Process(target=function, args=args)
    process.start()
    return process


def in_new_process(*argv):
    process = start_process(cli.main, [str(argument) for argument in argv])
    process.join(400)
    process.kill()
    assert process.exitcode == 0


def newest_checkpoint(folder, shard=""):
    return load_tree(
        max(folder.glob(f"checkpoints/step-*-update-{'[0-9]' * 10}{shard}.safetensors"))
    )


def metrics(folder):
    """The rows of metrics.csv, without their times."""
    path = folder / "metrics.csv"
    rows = parse_metrics(path.read_text(), path)
    return [{name: value for name, value in row.items() if name != "wall_s"} for row in rows]


def assert_same(a, b, where="state"):
    """Two nested states are equal, bit for bit."""
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}.{key}")
    elif isinstance(a, list | tuple):
        for position, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_same(x, y, f"{where}[{position}]")
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, where


def assert_same_run(a, b):
    assert_same(newest_checkpoint(a)["parts"], newest_checkpoint(b)["parts"])
    assert_same(load_tree(a / "policy.safetensors"), load_tree(b / "policy.safetensors"))
    assert metrics(a) == metrics(b)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert (process is None or process.is_alive()) and time.monotonic() < deadline
        time.sleep(0.0005)
