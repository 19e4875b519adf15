"""Exploration with a scale for each episode, and with noise that is held."""

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

from tests import tensor_envs
from tests.helpers import assert_same_run, box, train
from trl_components import cli, modules
from trl_components.collectors import GymCollector
from trl_components.envs.toys.pendulums import Pendulums
from trl_components.errors import InputError

STILL = TensorDictModule(lambda x: 0 * x[:, :1], ["observation"], ["action"])
ENVS = {"arrays": {"env": "Pendulum-v1", "num_envs": 16}, "tensors": {"env": lambda: Pendulums(16)}}


@pytest.mark.parametrize("kind", ENVS)
def test_each_episode_draws_its_own_noise_scale(kind):
    options = {"frames_per_batch": 16 * 400, "exploration_noise": (0.02, 0.2), "seed": 0}
    actions = GymCollector(policy=STILL, **ENVS[kind], **options).collect()["action"]
    scales = actions.reshape(16, 2, 200).std(-1) / 2  # The bounds are -2 and 2.
    assert 0.015 < scales.min() < 0.05 and 0.17 < scales.max() < 0.24
    assert scales.mean() == pytest.approx(0.11, abs=0.025)
    assert (scales[:, 0] - scales[:, 1]).abs().mean() > 0.03


@pytest.mark.parametrize("kind", ENVS)
def test_held_noise_lasts_k_steps_with_a_chance_of_one_over_k_squared(kind):
    actor = modules.SquashedGaussianActor(box(3), box(1, 2), hidden=[])
    torch.nn.init.zeros_(actor.net[0].weight), torch.nn.init.zeros_(actor.net[0].bias)
    options = {"frames_per_batch": 16 * 300, "hold_noise": 3, "seed": 0}
    rows = GymCollector(policy=actor, **ENVS[kind], **options).collect()
    noise = (rows["action"][..., 0] / 2).atanh().numpy()
    lengths = np.concatenate([np.diff(np.flatnonzero(np.diff(row))) for row in noise])
    shares = np.bincount(lengths) / len(lengths)
    assert shares == pytest.approx(np.array([0, 36, 9, 4]) / 49, abs=0.025)
    assert noise.std() == pytest.approx(1, abs=0.05) and ("collector", "noise") not in rows


@pytest.mark.parametrize("settings", ["sac hold_noise=8", "td3 exploration_noise=[0.01,0.4]"])
def test_a_run_resumes_exactly_in_the_middle_of_its_noise(settings, tmp_path):
    recipe, settings = settings.split()[0], f"{settings.split()[1]} env.num_envs=5"
    train(recipe, tmp_path / "whole", f"{settings} total_steps=150")
    train(recipe, tmp_path / "parts", settings)
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=150"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hold_noise": 4}, "takes_noise"), ({"exploration_noise": (0.4, 0.1)}, "least, most")],
)
def test_noise_that_cannot_be_applied_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        GymCollector(tensor_envs.Vector(2), STILL, frames_per_batch=2, **options)


def test_exploration_cannot_be_assigned_without_effect():
    with pytest.raises(InputError, match="fixed when it is built"):
        GymCollector("Pendulum-v1", frames_per_batch=1).exploration_noise = 0.0
