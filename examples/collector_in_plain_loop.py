"""Only the collector: a plain PyTorch loop clones a hand-written CartPole controller."""

import torch
from tensordict.nn import TensorDictModule

from trl_components.collectors import GymCollector, evaluate


def main() -> float:
    gains = torch.tensor([0.1, 0.5, 10.0, 2.0])
    teacher = TensorDictModule(lambda x: (x @ gains > 0).long(), ["observation"], ["action"])
    student = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(student.parameters(), 0.1)

    collector = GymCollector(
        "CartPole-v1", teacher, frames_per_batch=64, total_frames=12_800, num_envs=8, seed=0
    )
    for workspace in collector:  # A TensorDict of shape [8 environments, 8 steps].
        steps = workspace.reshape(-1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(student(steps["observation"]), steps["action"]).backward()
        optimizer.step()
    collector.shutdown()

    policy = TensorDictModule(lambda x: student(x).argmax(-1), ["observation"], ["action"])
    return evaluate("CartPole-v1", policy, episodes=5, num_envs=5).mean_return


if __name__ == "__main__":
    print(f"The student's return: {main():.0f}")
