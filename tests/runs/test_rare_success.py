"""An environment that mentions success only when it happens."""

import gymnasium as gym
import numpy as np

from tests.helpers import box, metrics, summary, train
from tests.reports.folders import logged
from trl_components import reports
from trl_components.runs.files.folder import RunFolder


class Lucky(gym.Env):
    """Episodes of one step. It wins, with a reward of 1, while the test says so."""

    observation_space = action_space = box(1)
    steps, lucky = 0, range(25, 45)

    def __init__(self, counts=True):
        self.counts = counts

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        wins = Lucky.steps in self.lucky
        Lucky.steps += self.counts
        return np.zeros(1, np.float32), float(wins), True, False, {"success": True} if wins else {}


def test_a_score_without_any_success_is_a_rate_of_zero(tmp_path, monkeypatch):
    monkeypatch.setattr(Lucky, "steps", 0)
    settings = f"env.id={__name__}:Lucky eval.env.kwargs.counts=false total_steps=80"
    train("sac", tmp_path, f"{settings} eval.every=20 log.every=20")
    assert [row["eval_success"] for row in metrics(tmp_path)[1:]] == [1, 0, 0]
    assert metrics(tmp_path)[-1]["train_success"] == summary(tmp_path)["eval_success"] == 0
    (curve,) = reports.compare([tmp_path]).curves
    assert (curve.metric, curve.y.tolist()) == ("eval_success", [0, 1, 0, 0])


def test_a_seed_that_never_succeeds_lowers_the_mean(tmp_path):
    logged(tmp_path / "a", "10,0,0, 20,5,1,1", "env_steps,updates,eval_return,eval_success")
    logged(tmp_path / "b", "10,0,0 20,5,0", seed=1, score=0.0)
    RunFolder(tmp_path / "a").write_summary({"eval_return": 1.0, "eval_success": 1.0})
    (curve,) = reports.compare([tmp_path]).curves
    assert (curve.metric, curve.y.tolist()) == ("eval_success", [0, 0.5])
