"""Our collector and loss under TorchRL's Trainer."""

import gymnasium as gym
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

from trl_components.collectors import GymCollector
from trl_components.modules import CriticEnsemble, SquashedGaussianActor
from trl_components.objectives import SACLoss


def main(env_id: str = "Pendulum-v1", frames: int = 10_000) -> torch.nn.Module:
    env = gym.make(env_id)
    spaces = env.observation_space, env.action_space
    actor = SquashedGaussianActor(*spaces, hidden=[64, 64])
    loss = SACLoss(actor, CriticEnsemble(*spaces, hidden=[64, 64]), alpha_init=0.1)
    trainer = Trainer(
        collector=GymCollector(env, actor, frames_per_batch=100, total_frames=frames, seed=0),
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=100,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 3e-3),
    )
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(frames), batch_size=128)
    ReplayBufferTrainer(replay, flatten_tensordicts=True).register(trainer)
    trainer.register_op("post_optim", SoftUpdate(loss, tau=0.005).step)
    trainer.train()
    return actor


if __name__ == "__main__":
    main()
