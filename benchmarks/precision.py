"""How far Q-values are from the truth in each precision, with offsets in observations and rewards.

    python benchmarks/precision.py

SAC at its default sizes pushes a point to the middle of a line. The error is the root mean square
over a grid of places and pushes. Regret is the return that an episode loses against the best play.
"""

import argparse
import tempfile

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from trl_components import cli, load_policy

GAMMA, STRIDE, LENGTH = 0.9, 0.2, 20
CASES = [(0, 0, 5_000), (1_000, 0, 5_000), (0, 100, 14_000)]
"""The offsets of observations and of rewards, and the steps of training."""
SETTINGS = f"gamma={GAMMA} tau=0.05 lr_schedule.kind=linear compile=true threads=1"
SETTINGS += " alpha.fixed=true alpha.init=0.001"  # So that values hold hardly any entropy.


class Rail(gym.Env):
    """Each step costs the distance from the middle at which it ends."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, origin: float, wage: float) -> None:
        self.origin, self.wage = origin, wage
        self.observation_space = Box(origin - 1, origin + 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-1, 1, 1), 0
        return np.float32(self.origin + self.place), {}

    def step(self, action: np.ndarray) -> tuple:
        self.place, self.steps = pushed(self.place, action), self.steps + 1
        reward = self.wage - abs(self.place.item())
        return np.float32(self.origin + self.place), reward, False, self.steps == LENGTH, {}


def pushed(places: np.ndarray, pushes: np.ndarray) -> np.ndarray:
    return np.clip(places + STRIDE * pushes, -1, 1)


def least_distances(places: np.ndarray) -> np.ndarray:
    """After 0, 1, 2 and more steps of the best play."""
    return np.maximum(abs(places) - STRIDE * np.arange(LENGTH + 1), 0)


def error_and_regret(origin: float, wage: float, settings: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        task = f"env.id=precision:Rail env.kwargs={{origin:{origin},wage:{wage}}} eval.every=0"
        cli.main(["sac", *f"{task} {SETTINGS} {settings} run_dir={folder}".split()])
        policy = load_policy(folder)
    places, pushes = (x.reshape(-1, 1) for x in np.mgrid[-1:1:21j, -1:1:11j])
    costs = least_distances(pushed(places, pushes)) @ GAMMA ** np.arange(LENGTH + 1)
    found = np.asarray(policy.q_values(np.float32(origin + places), np.float32(pushes)))
    error = np.sqrt(np.mean((found.mean(-1) - wage / (1 - GAMMA) + costs) ** 2))
    regret = -least_distances(places)[:, 1:].sum(-1).mean()
    for _ in range(LENGTH):
        places = pushed(places, np.asarray(policy.act(np.float32(origin + places))))
        regret += abs(places).mean()
    return error, regret


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    for origin, wage, steps in CASES:
        for precision in ("float32", "bfloat16"):
            settings = f"total_steps={steps} normalize={bool(origin)} precision={precision}"
            runs = [error_and_regret(origin, wage, f"{settings} seed={seed}") for seed in seeds]
            errors, regrets = (", ".join(f"{x:.3f}" for x in of) for of in zip(*runs, strict=True))
            offsets = f"observations +{origin}, rewards +{wage}"
            print(f"{offsets}, {precision}: errors {errors}; regrets {regrets}")
