"""The benchmarks are too long to run here, but they must follow the library as it changes."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.helpers import train
from trl_components import load_policy

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_a_benchmark_imports_and_says_what_it_measures(name, script):
    if name == "sb3_sac":
        pytest.importorskip("stable_baselines3")
    assert script(name).__doc__


def test_the_value_error_is_judged_by_the_runs_own_critics(script, tmp_path):
    train("sac", tmp_path, "env.id=Pendulum-v1")
    observations = torch.rand(4, 3)
    judge = script("value_error").trained_values(str(tmp_path))
    values = judge(TensorDict(observation=observations, batch_size=[4]))["state_value"]
    assert_close(values.detach().numpy(), load_policy(tmp_path).q_values(observations.numpy()))
