"""A LossModule of your own in our Learner: reward-weighted regression, compiled."""

import gymnasium as gym
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.objectives import LossModule

from trl_components.collectors import GymCollector
from trl_components.data import ReplayBuffer
from trl_components.modules import DeterministicActor
from trl_components.training import Group, Learner


class ImitateTheBest(LossModule):
    """Regress on the stored actions, weighted by how well they paid."""

    def __init__(self, actor: DeterministicActor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, batch: TensorDictBase) -> TensorDict:
        chosen = self.actor(batch.select("observation"))["action"]
        weight = (5 * batch["next", "reward"]).softmax(0)
        return TensorDict(loss_actor=(weight * (chosen - batch["action"]).square()).sum())


def main(env_id: str = "Pendulum-v1", compile: bool = True) -> torch.nn.Module:
    env = gym.make(env_id)
    actor = DeterministicActor(env.observation_space, env.action_space, hidden=[32])
    groups = {"actor": Group("loss_actor", torch.optim.Adam(actor.parameters(), 1e-2), clip=1.0)}
    learner = Learner(ImitateTheBest(actor), groups, compile=compile)
    replay = ReplayBuffer(2_000, batch_size=256)
    replay.extend(GymCollector(env, None, frames_per_batch=2_000, seed=0).collect())
    for batch in replay.batches(300):
        learner.update(batch)
    print(learner.metrics())
    return actor


if __name__ == "__main__":
    main()
