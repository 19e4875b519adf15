"""Whole training steps per second, ours beside other libraries', in one run.

    python benchmarks/training_step.py sac        # or td3, or her

The work: one environment, two hidden layers of 256 ReLU units, two critics, batch 256, float32,
Adam, and one update for each step. SAC updates actor, temperature and targets at every step, and
TD3 its actor and targets at every second. `her` is SAC with hindsight on FetchReach, with 64 units
a layer. Start-up, 300 random steps, 100 steps of training and compilation are left out.
"""

import argparse
import importlib
import importlib.util
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import timing

RANDOM_STEPS, SETTLING_STEPS, BATCH = 300, 100, 256
PEERS = {
    "sac": ["stable_baselines3", "sbx", "torchrl"],
    "td3": ["stable_baselines3", "sbx"],
    "her": ["stable_baselines3"],
}

Train = Callable[[int], Any]


def ours(options: argparse.Namespace) -> Train:
    """The loop of the recipe, with its `Run`."""
    from trl_components import assembly, modules
    from trl_components.settings.loading import load_settings

    kind = {
        "sac": assembly.SACSettings,
        "td3": assembly.TD3Settings,
        "her": assembly.GoalSACSettings,
    }
    folder = tempfile.TemporaryDirectory()
    settings = {
        "env.id": options.env,
        "hidden": options.hidden,
        "warmup_steps": RANDOM_STEPS,
        "total_steps": 10**6,
        "device": options.device,
        "compile": True,
        "eval.every": 0,
        "checkpoint.every": 0,
        "run_dir": folder.name,
    }
    cfg, td3 = load_settings(kind[options.work], settings), options.work == "td3"
    actor_class = modules.DeterministicActor if td3 else modules.SquashedGaussianActor
    actor, critics = assembly.build_networks(cfg, actor_class, *assembly.env_spaces(cfg))
    learner = (assembly.build_td3 if td3 else assembly.build_sac)(cfg, actor, critics)
    collector = assembly.build_collector(cfg, actor, exploration_noise=0.1 * td3)
    hindsight = assembly.build_her(cfg)[0] if options.work == "her" else None
    replay = assembly.build_replay(cfg, collector, hindsight)
    run = assembly.open_run(cfg).__enter__()
    run.track(policy=actor, collector=collector, learner=learner, replay=replay)

    def train(steps: int, _keep: Any = folder) -> None:
        end = run.steps + steps
        while run.steps < end:
            replay.extend(collector.collect(run.frames_due))
            for batch in replay.batches(run.updates_due):
                replay.update_priority(batch["index"], learner.update(batch)["td_error"])
            run.report()
        learner.check_finite()  # On a GPU, this waits for the last update.

    return train


def baselines(options: argparse.Namespace) -> Train:
    """Stable-Baselines3 and SBX have one interface."""
    from trl_components.envs import make_env

    library = importlib.import_module(options.worker)
    arguments = {
        "batch_size": BATCH,
        "learning_starts": RANDOM_STEPS,
        "seed": 0,
        "device": options.device,
    }
    if options.work == "her":
        arguments |= {
            "replay_buffer_class": library.HerReplayBuffer,
            "gamma": 0.95,
            "learning_rate": 1e-3,
        }
    model = (library.TD3 if options.work == "td3" else library.SAC)(
        "MultiInputPolicy" if options.work == "her" else "MlpPolicy",
        make_env(options.env),
        policy_kwargs={"net_arch": options.hidden},
        **arguments,
    )
    return lambda steps: model.learn(steps, reset_num_timesteps=model.num_timesteps == 0)


def stock_torchrl(options: argparse.Namespace) -> Train:
    """SAC from TorchRL's own collector, buffer and loss, collecting 100 steps at a time."""
    import torch
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import collectors, data, envs, modules, objectives

    env = envs.TransformedEnv(envs.GymEnv(options.env, device=options.device), envs.DoubleToFloat())
    spec, (inputs,) = env.action_spec, env.observation_spec["observation"].shape
    layers = {
        "num_cells": options.hidden,
        "activation_class": torch.nn.ReLU,
        "device": options.device,
    }
    net = torch.nn.Sequential(
        modules.MLP(inputs, 2 * spec.shape[0], **layers), NormalParamExtractor()
    )
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.low, "high": spec.high},
    )
    critic = modules.ValueOperator(
        modules.MLP(inputs + spec.shape[0], 1, **layers), ["observation", "action"]
    )
    loss = objectives.SACLoss(actor, critic, action_spec=spec, loss_function="l2")
    updater, optimizer = (
        objectives.SoftUpdate(loss, tau=0.005),
        torch.optim.Adam(loss.parameters(), 3e-4),
    )
    storage = data.LazyTensorStorage(100_000, device=options.device)
    replay = data.TensorDictReplayBuffer(storage=storage, batch_size=BATCH)
    chunks = iter(collectors.Collector(env, actor, frames_per_batch=100))

    def train(steps: int) -> None:
        for _ in range(steps // 100):
            replay.extend(next(chunks))
            for _ in range(100 if len(replay) > RANDOM_STEPS else 0):
                out = loss(replay.sample())
                optimizer.zero_grad()
                (out["loss_qvalue"] + out["loss_actor"] + out["loss_alpha"]).backward()
                optimizer.step()
                updater.step()

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=PEERS)
    parser.add_argument("--env")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--hundreds", type=int, default=10, help="hundreds of steps in a timed window"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.env = options.env or ("FetchReach-v4" if options.work == "her" else "HalfCheetah-v5")
    options.hidden, steps = [64 if options.work == "her" else 256] * 2, 100 * options.hundreds
    if options.worker:
        warnings.simplefilter("ignore")
        train = {"ours": ours, "torchrl": stock_torchrl}.get(options.worker, baselines)(options)
        train(RANDOM_STEPS + SETTLING_STEPS)
        timing.serve(lambda: timing.rate(lambda: train(steps), steps))
        return
    peers = [peer for peer in PEERS[options.work] if importlib.util.find_spec(peer)]
    if missing := set(PEERS[options.work]) - set(peers):
        print(f'Not installed: {", ".join(missing)}. pip install ".[bench]" adds them.')
    print(f"{options.work} on {options.env}, {options.device}; {timing.machine()}")
    command = [*sys.argv, "--worker"]
    timing.compare({name: [*command, name] for name in ["ours", *peers]}, options.repeats)


if __name__ == "__main__":
    main()
