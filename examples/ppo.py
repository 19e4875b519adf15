"""TorchRL's stock PPO loss and advantage estimator, on our collector.

python ppo.py
"""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from trl_components.collectors import GymCollector, evaluate


def train(steps: int = 100_000, goal: float = 450, seed: int = 0) -> float:
    """Returns the first evaluation that reaches `goal`, or else the last."""
    torch.manual_seed(seed)
    actor = ProbabilisticActor(
        TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), ["observation"])
    advantage = GAE(gamma=0.98, lmbda=0.8, value_network=critic)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    collector = GymCollector(
        "CartPole-v1",
        actor,
        frames_per_batch=512,
        total_frames=steps,
        num_envs=8,
        seed=seed,
        policy_keys=["action_log_prob"],
    )
    score = 0.0
    for number, workspace in enumerate(collector, start=1):  # [environments, time]
        with torch.no_grad():
            rows = advantage(workspace).reshape(-1)
        for _ in range(15):
            losses = loss(rows)
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
        if number % 10 == 0:
            score = evaluate("CartPole-v1", actor, episodes=10, num_envs=10).mean_return
            print(f"{collector.frames:>7,} steps: return {score:.0f}")
            if score >= goal:
                break
    return score


if __name__ == "__main__":
    train()
