"""Environments that seed the global generators, or a generator of their own."""

import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.helpers import assert_same_run, box, train
from trl_components.collectors import evaluate
from trl_components.runs import load_policy


class PaysItsStart(gym.Env):
    observation_space, action_space = box(1), box(1)

    def draw(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = np.array([self.draw()], np.float32)
        return self.start, {}

    def step(self, action):
        return self.start, float(self.start[0]), True, False, {}


class SeedsAll(PaysItsStart):
    def __init__(self):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(42)

    def draw(self):
        return np.random.random()


class DrawsItsLayout(PaysItsStart):
    def __init__(self):
        layout = np.random.random()
        self.draw = lambda: layout


class OwnGenerator(PaysItsStart):
    def __init__(self):
        self.draw = np.random.default_rng(0).random


def returns(env, **options):
    return [
        x.total_reward for x in evaluate(env, None, episodes=10, num_envs=5, **options).episodes
    ]


def test_seeds_differ_in_their_first_weights_and_their_scores(tmp_path):
    scores, actions = set(), set()
    for seed in range(2):
        settings = f"env.id={__name__}:SeedsAll seed={seed} lr=1e-30"
        scores.add(train("td3", tmp_path / str(seed), settings)["eval_return"])
        actions.add(load_policy(tmp_path / str(seed)).act(np.zeros(1)).item())
    assert len(scores) == len(actions) == 2


def test_evaluation_plays_the_episodes_of_its_own_seed():
    first, second = (returns(SeedsAll, seed=seed) for seed in (0, 1))
    assert len({*first, *second}) == 20


def test_copies_that_draw_a_layout_get_different_ones():
    assert len(set(returns(DrawsItsLayout))) == 5


def test_a_module_that_seeds_at_its_first_import_changes_nothing(tmp_path, monkeypatch):
    source = f"import torch\nfrom {__name__} import PaysItsStart\ntorch.manual_seed(0)\n"
    (tmp_path / "seeds_on_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        train("td3", tmp_path / name, "env.id=seeds_on_import:PaysItsStart")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_copies_that_play_the_same_episodes_are_reported():
    with pytest.warns(UserWarning, match="All 5 copies of the environment began the same"):
        assert len(set(returns(OwnGenerator))) == 2
    with warnings.catch_warnings(action="error"):
        assert len(set(returns(PaysItsStart))) == 10
