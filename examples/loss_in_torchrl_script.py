"""A stock TorchRL script, in which only the import of SACLoss has changed."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SoftUpdate

from trl_components.objectives import SACLoss  # Was: from torchrl.objectives import SACLoss


def main(env_id: str = "Pendulum-v1", frames: int = 10_000) -> torch.nn.Module:
    env = GymEnv(env_id)
    spec, (size,) = env.action_spec, env.observation_spec["observation"].shape
    net = torch.nn.Sequential(
        MLP(size, 2 * spec.shape[0], num_cells=[64, 64]), NormalParamExtractor()
    )
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.low, "high": spec.high},
    )
    critic_net = MLP(size + spec.shape[0], 1, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    loss = SACLoss(actor, ValueOperator(critic_net, ["observation", "action"]), alpha_init=0.1)
    loss.make_value_estimator(gamma=0.99)
    updater = SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(frames), batch_size=128)

    collector = Collector(env, actor, frames_per_batch=100, total_frames=frames)
    for data in collector:
        replay.extend(data)
        for _ in range(100):
            losses = loss(replay.sample())
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            updater.step()
        print(f"{len(replay)} steps, mean reward {data['next', 'reward'].mean():.2f}")
    collector.shutdown()
    return actor


if __name__ == "__main__":
    main()
