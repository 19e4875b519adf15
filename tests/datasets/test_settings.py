"""The settings that decide how doubtful data is read."""

import numpy as np
import pytest

from tests.datasets.test_layouts import played
from tests.helpers import arguments, refusal, summary, train
from trl_components import assembly, cli
from trl_components.collectors import GymCollector
from trl_components.settings import SACSettings
from trl_components.settings.loading import load_settings

LIMIT = "env.kwargs.max_episode_steps"


def logged(path, **settings):
    usual = {"env.id": "Pendulum-v1", "data.source": str(path), "replay.capacity": 9}
    cfg = load_settings(SACSettings, usual | settings)
    return assembly.build_replay(cfg, GymCollector(cfg.env_factory(), frames_per_batch=1)).logged[:]


@pytest.mark.parametrize(
    "task",
    [
        "env.id=Pendulum-v1",
        "env.id=Pendulum-v1 env.single_instance=true",
        "env.id=gymnasium.envs.classic_control:PendulumEnv",
    ],
)
def test_the_environments_limit_shows_that_terminals_are_timeouts(task, tmp_path, capsys):
    arrays = played("Pendulum-v1", 2, 5)[0]
    arrays["terminals"] = arrays.pop("timeouts")
    np.savez(path := tmp_path / "data.npz", **arrays)
    said = refusal(
        capsys, arguments("sac", tmp_path / "run", f"{task} {LIMIT}=5 data.source={path}")
    )
    assert "environment's time limit" in said and "data.limit_is_terminal=false" in said
    for answer in (False, True):
        rows = logged(path, **{LIMIT: 5, "data.limit_is_terminal": answer})
        assert rows["next", "terminated"].sum() == 2 * answer and rows["next", "done"].sum() == 2


def test_scaled_actions_get_the_environments_units(tmp_path):
    arrays = played("Pendulum-v1", 3, 30)[0]
    real = arrays["actions"]
    arrays |= {"dones": arrays.pop("terminals") | arrays["timeouts"], "actions": real / 2}
    np.savez(path := tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=r"data\.rescale_actions=true"):
        logged(path)
    rows = logged(path, **{"data.rescale_actions": True})
    np.testing.assert_allclose(rows["action"], real, atol=1e-6)


def test_a_run_that_met_a_cost_resumes_with_the_setting_that_keeps_it(tmp_path, capsys):
    task = "env.id=tests.odd_envs:FinedWalk her.ends_on_success=false"
    train("goal_sac", tmp_path, f"{task} total_steps=1 warmup_steps=50")
    assert "A step paid" in refusal(capsys, ["resume", tmp_path, "total_steps=100"])
    cli.main(["resume", str(tmp_path), "total_steps=100", "her.keep_reward_difference=true"])
    assert summary(tmp_path)["env_steps"] == 100


def test_clipped_rewards_are_neither_mixed_with_raw_ones_nor_reported(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    train("dqn", tmp_path / "a", "clip_rewards=true")
    cli.main(["dataset", str(tmp_path / "a"), "clipped-v0"])
    said = capsys.readouterr().out
    assert "are clipped" in said and "mean return" not in said
    for place, source in enumerate((tmp_path / "a", "clipped-v0")):
        settings, folder = f"env.id=CartPole-v1 data.source={source}", tmp_path / str(place)
        assert "were clipped" in refusal(capsys, arguments("dqn", folder, settings))
        assert train("dqn", folder, f"{settings} clip_rewards=true")["updates"] == 25
