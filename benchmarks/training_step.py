"""Whole training steps per second, ours beside other libraries', in one run.

    python benchmarks/training_step.py sac        # or td3, her or dqn
    python benchmarks/training_step.py sac --env Pendulum-v1 --hidden 8 8 --batch 8 --against OLD

The work: one environment, two hidden layers of 256 ReLU units, two critics, batch 256, float32,
Adam, and one update for each step. SAC updates actor, temperature and targets at every step, and
TD3 its actor and targets at every second. `her` is SAC with hindsight on FetchReach, with 64 units
a layer. `dqn` has one network, on CartPole, with the plain target and the Huber loss. Start-up, 300
random steps, 100 steps of training and compilation are left out.

With --against, the rival is another version of this library: `pip install --no-deps --target OLD`.
--ours gives settings to this version alone, such as precision=auto. It is then timed without them
too, as "plain".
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

RANDOM_STEPS, SETTLING_STEPS = 300, 100
PEERS = {
    "sac": ["stable_baselines3", "sbx", "torchrl"],
    "td3": ["stable_baselines3", "sbx"],
    "her": ["stable_baselines3"],
    "dqn": ["stable_baselines3"],
}
ENVS = {"her": "FetchReach-v4", "dqn": "CartPole-v1"}
EPSILON, TARGET_PERIOD = 0.05, 100

Train = Callable[[int], Any]


def serve(train: Train, steps: int) -> None:
    train(RANDOM_STEPS + SETTLING_STEPS)
    timing.serve(lambda: timing.rate(lambda: train(steps), steps))


def ours(options: argparse.Namespace) -> None:
    """The loop of the recipe, with its `Run`, also for release 0.2.0."""
    from trl_components import assembly, modules, objectives
    from trl_components import settings as kinds

    td3, her, dqn = (options.work == name for name in ("td3", "her", "dqn"))

    def method(cfg: Any) -> tuple[Any, Any]:
        spaces = assembly.env_spaces(cfg)
        encoder = assembly.build_encoder(cfg, spaces[0])
        if dqn:
            network = modules.QNetwork(encoder, spaces[1], hidden=cfg.hidden)
            return network, objectives.DQNLoss(network, **cfg.loss_options())
        actor_class = modules.DeterministicActor if td3 else modules.SquashedGaussianActor
        actor = actor_class(encoder, spaces[1], hidden=cfg.hidden)
        critics = modules.CriticEnsemble(encoder.sibling(), spaces[1], hidden=cfg.hidden)
        loss_class = objectives.TD3Loss if td3 else objectives.SACLoss
        return actor, loss_class(actor, critics, **cfg.loss_options())

    def main(cfg: Any) -> None:
        actor, loss = method(cfg)
        learner = assembly.build_learner(cfg, loss)
        exploring = {"epsilon": EPSILON} if dqn else {"exploration_noise": 0.1 * td3}
        collector = assembly.build_collector(cfg, actor, **exploring)
        replay = assembly.build_replay(cfg, collector, assembly.build_her(cfg)[0] if her else None)

        def by_hand(replay: Any, count: int) -> None:
            for batch in replay.batches(count):
                replay.update_priority(batch["index"], learner.update(batch)["td_error"])

        train_round = getattr(learner, "train", by_hand)

        def train(steps: int) -> None:
            end = run.steps + steps
            while run.steps < end:
                replay.extend(collector.collect(run.frames_due))
                train_round(replay, run.updates_due)
                run.report()
            learner.check_finite()  # On a GPU, this waits for the last update.

        with assembly.open_run(cfg) as run:
            run.track(policy=actor, collector=collector, learner=learner, replay=replay)
            serve(train, 100 * options.hundreds)

    kind = getattr(kinds, f"{'GoalSAC' if her else options.work.upper()}Settings")
    settings = f"env.id={options.env} warmup_steps={RANDOM_STEPS} batch_size={options.batch}"
    settings += f" device={options.device} threads={options.threads or 'null'} total_steps=1e7"
    settings += " compile=true eval.every=0 checkpoint.every=0"
    if options.worker == "ours":
        settings += f" {options.ours}"
    if dqn:
        settings += f" updates_per_step=1 double=false loss=smooth_l1 target_period={TARGET_PERIOD}"
    with tempfile.TemporaryDirectory() as folder:
        assembly.recipe(kind)(main)(
            [*settings.split(), f"hidden={options.hidden}", f"run_dir={folder}"]
        )


def baselines(options: argparse.Namespace) -> Train:
    """Stable-Baselines3 and SBX have one interface."""
    from trl_components.envs import make_env

    library = importlib.import_module(options.worker)
    arguments = {
        "batch_size": options.batch,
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
    if options.work == "dqn":
        arguments |= {"train_freq": 1, "target_update_interval": TARGET_PERIOD}
        arguments |= dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), EPSILON)
    model = getattr(library, "SAC" if options.work == "her" else options.work.upper())(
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
    replay = data.TensorDictReplayBuffer(storage=storage, batch_size=options.batch)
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
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--hidden", type=int, nargs="+")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--threads", type=int, help="for this library; by default it chooses")
    parser.add_argument("--against", metavar="FOLDER")
    parser.add_argument("--ours", metavar="SETTINGS", default="")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.env = options.env or ENVS.get(options.work, "HalfCheetah-v5")
    options.hidden = options.hidden or [64 if options.work == "her" else 256] * 2
    if options.worker:
        warnings.simplefilter("ignore")
        sys.path[:0] = [options.against] * (options.worker == "other")
        if options.worker in ("ours", "plain", "other"):
            return ours(options)
        library = stock_torchrl if options.worker == "torchrl" else baselines
        return serve(library(options), 100 * options.hundreds)
    peers = [peer for peer in PEERS[options.work] if importlib.util.find_spec(peer)]
    if options.against:
        peers = ["other"]
    elif missing := set(PEERS[options.work]) - set(peers):
        print(f'Not installed: {", ".join(missing)}. pip install ".[bench]" adds them.')
    print(f"{options.work} on {options.env}, {options.device}; {timing.machine()}")
    command = [*sys.argv, "--worker"]
    names = ["ours", *["plain"] * bool(options.ours), *peers]
    timing.compare({name: [*command, name] for name in names}, options.repeats)


if __name__ == "__main__":
    main()
