"""Where a value-aware model wins: held-out value error against plain squared error.

    python benchmarks/value_error.py RUN_DIR

RUN_DIR is a finished `sac` run on Pendulum-v1. Its critics never see the distractors. Each model
has two hidden layers and gets 3,000 Adam steps on 8,000 transitions of the run's noisy policy.
"""

import argparse
import statistics

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule

from trl_components import load_policy, modules
from trl_components.collectors import GymCollector
from trl_components.envs import Distractors, make_env
from trl_components.objectives import CriticValues, LikelihoodLoss, SACLoss, VAMLLoss
from trl_components.runs.files.checkpoints import load_checkpoint
from trl_components.runs.files.folder import RunFolder
from trl_components.training import Group, Learner

ROWS = [(0, 16), (20, 16), (20, 200)]  # Distractors and width.


def blind(module: torch.nn.Module, out_key: str) -> TensorDictModule:
    """`module`, shown only Pendulum's own three dimensions."""
    return TensorDictModule(
        lambda x: module(TensorDict(observation=x[..., :3], batch_size=x.shape[:-1]))[out_key],
        ["observation"],
        [out_key],
    )


def trained_values(run_dir: str) -> TensorDictModule:
    actor, folder = load_policy(run_dir).actor, RunFolder(run_dir)
    config, parts = folder.read_config(), load_checkpoint(folder.newest_checkpoint())["parts"]
    critics = modules.CriticEnsemble(
        actor.encoder.observation_space, actor.action_space, hidden=config["hidden"]
    )
    loss = SACLoss(actor, critics)
    loss.load_state_dict(parts["learner"]["loss"])
    return blind(CriticValues(loss, "online"), "state_value")


def value_error(loss: LikelihoodLoss, values: TensorDictModule, data: TensorDictBase) -> float:
    training, held_out = loss.prepared(data[:8_000]), data[8_000:]
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3, fused=True)
    learner = Learner(loss, {"model": Group("loss_model", optimizer)}, compile=False)
    for rows in torch.randint(len(training), (3_000, 256)):
        learner.update(training[rows])
    with torch.no_grad():
        predicted = loss.model(held_out.exclude("next"))["next"]
        guess, truth = (values(x.copy())["state_value"] for x in (predicted, held_out["next"]))
    return (guess - truth).square().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run_dir")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    values, policy = trained_values(options.run_dir), blind(load_policy(options.run_dir), "action")
    print(f"{'distractors':>11}{'width':>7}{'plain':>10}{'vagram':>10}")
    for distractors, width in ROWS:
        errors: dict[str, list[float]] = {"plain": [], "vagram": []}
        for seed in range(options.seeds):
            collector = GymCollector(
                lambda n=distractors: Distractors(make_env("Pendulum-v1", max_episode_steps=50), n),
                policy,
                frames_per_batch=10_000,
                num_envs=20,
                seed=seed,
                exploration_noise=0.5,
            )
            data = collector.collect().reshape(-1)
            for name, found in errors.items():
                torch.manual_seed(seed)
                spaces = collector.observation_space, collector.action_space
                model = modules.DynamicsModel(*spaces, head="deterministic", hidden=[width] * 2)
                loss = LikelihoodLoss(model) if name == "plain" else VAMLLoss(model, values)
                found.append(value_error(loss, values, data))
        medians = "".join(f"{statistics.median(found):>10.3g}" for found in errors.values())
        print(f"{distractors:>11}{width:>7}{medians}", flush=True)


if __name__ == "__main__":
    main()
