"""A rule of one's own for the end of imagined episodes."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.collectors.test_model_collector import MODEL
from tests.helpers import arguments, box, refusal, train
from trl_components.collectors import ModelCollector
from trl_components.modules import SquashedGaussianActor

SMALL = "model.hidden=[8] model.max_epochs=1 rollout.per_step=4 rollout.length=2"
SMALL += " updates_per_step=0.2 total_steps=70"


def in_place(x):
    x -= 12
    return x[:, 0] == 0


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: np.asarray(x) == 12,
        lambda x: np.all(x.astype(int) == 12, axis=1),
        lambda x: (~np.isfinite(x)).any(-1) | (x[:, 0] == 12),
        lambda x: x.cpu().numpy()[:, 0] == 12,
        lambda x: (x.abs() == 12).float(),
        lambda x: [row[0] == 12 for row in x.tolist()],
        in_place,
    ],
)
def test_a_rule_in_numpy_or_torch_ends_rollouts_at_the_same_step(rule):
    policy = SquashedGaussianActor(box(1), box(1), hidden=[])
    starts = TensorDict(observation=torch.tensor([[0.0], [10.0]]), batch_size=[2])
    steps = ModelCollector(MODEL, policy, terminated=rule, length=3).collect(starts)
    assert steps["next", "terminated"][..., 0].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert steps["next", "observation"][..., 0].tolist() == [[1, 2, 3], [11, 12, 0]]


def in_numpy(observations):
    return np.asarray(observations)[:, :1] < -0.9


def of_three(observations, actions, following):
    return following[:, 0] < 0


def of_one_row(observation):
    return observation[0] < 0


def of_each_number(observations):
    return observations < 0


def of_the_batch(observations):
    return bool((observations < 0).any())


def height(observations):
    return observations[:, 0]


def silent(observations):
    pass


def test_a_run_trains_with_a_rule_in_numpy(tmp_path):
    rule = "model.termination=tests.collectors.test_own_termination:in_numpy"
    assert train("vaml", tmp_path, f"{SMALL} {rule}")["updates"] == 4


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("of_three", "must take one argument"),
        ("SMALL", "must take one argument"),
        ("of_one_row", "must give one flag for each row"),
        ("of_each_number", "must give one flag for each row"),
        ("of_the_batch", "must give one flag for each row"),
        ("height", "must give true or false"),
        ("silent", "must give true or false"),
    ],
)
def test_any_other_rule_is_refused_before_the_run_starts(name, cause, tmp_path, capsys):
    rule = f"model.termination=tests.collectors.test_own_termination:{name}"
    assert f"{rule} {cause}" in refusal(capsys, arguments("vaml", tmp_path, f"{SMALL} {rule}"))
    assert not (tmp_path / "config.yaml").exists()


def test_a_rule_is_refused_where_it_would_get_normalised_observations(tmp_path, capsys):
    settings = "model.termination=trl_components.methods.model_based.termination:never"
    settings += " env.wrappers=[gymnasium.wrappers:NormalizeObservation]"
    assert "as NormalizeObservation scales" in refusal(
        capsys, arguments("vaml", tmp_path, settings)
    )
