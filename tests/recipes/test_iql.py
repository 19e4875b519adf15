"""The iql recipe, from logs to a policy that is used."""

import numpy as np
import pytest
import torch

from tests.datasets.test_training import demonstrations
from tests.helpers import arguments, assert_same, metrics, newest_checkpoint, refusal, train
from tests.toys import Corridor
from trl_components import cli, load_policy

TASK = "env.id=tests.toys:Corridor total_steps=0"


@pytest.fixture
def data(tmp_path):
    return f"{TASK} data.source={demonstrations(tmp_path / 'data.npz', 3)} data.updates=10"


def wandering(path):
    """Of `Corridor`, whose end one walker in five heads for. Many actions lie on a bound."""
    env, chance, rows = Corridor(), np.random.default_rng(0), []
    for episode in range(150):
        observation, is_over, way = env.reset()[0], False, 1.0 if episode % 5 == 0 else -0.5
        while not is_over:
            action = np.clip(chance.normal(way, 1.0, 1), -1, 1)
            following, reward, ended, cut, _ = env.step(action)
            rows.append((observation, action, reward, following, ended, cut))
            observation, is_over = following, ended or cut
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return path


def test_it_solves_a_task_from_mostly_bad_logs_where_cloning_fails(tmp_path):
    settings = f"{TASK} data.source={wandering(tmp_path / 'data.npz')} data.updates=400 hidden=[32]"
    settings += " batch_size=128 lr=0.01 tau=0.1 gamma=0.9 expectile=0.9 reward_scale=10"
    assert train("iql", tmp_path / "cloned", f"{settings} beta=0")["eval_success"] == 0
    assert train("iql", tmp_path / "iql", settings)["eval_success"] == 1
    # From the last place, a step to the right ends the task and pays 0.99.
    values = load_policy(tmp_path / "iql").q_values(np.float32([0.95]), np.float32([1]))
    assert values == pytest.approx([0.99, 0.99], abs=0.1)


def test_it_goes_online_and_its_runs_serve_every_tool(data, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    train("iql", first, data)
    cli.main(["resume", str(first), "total_steps=70"])
    last = metrics(first)[-1]
    assert (last["env_steps"], last["updates"]) == (70, 30) and "train_return" in last
    cli.main(["eval", str(first)])
    assert f"Return {last['eval_return']:.2f}" in capsys.readouterr().out
    cli.main(["export", str(first)])
    places = np.float32([[0.1], [0.9]])
    exported = torch.export.load(first / "policy.pt2").module()(torch.from_numpy(places))
    np.testing.assert_allclose(exported.detach(), load_policy(first).act(places), atol=1e-6)
    train("iql", second, f"{data} init_from={first} lr=1e-12")
    old, new = (newest_checkpoint(x)["parts"]["learner"]["loss"] for x in (first, second))
    kept = [name for name in old if name.startswith(("actor", "qvalue", "value"))]
    assert "value_network.net.0.weight" in kept
    torch.testing.assert_close(*({name: x[name] for name in kept} for x in (new, old)))


def test_cloning_from_images_does_not_depend_on_the_critics(tmp_path):
    task = "env.id=trl/Catch-v0 env.kwargs.continuous=true"
    train("td3", tmp_path / "source", f"{task} total_steps=60")
    task += f" data.source={tmp_path / 'source'} data.updates=3 total_steps=0 beta=0"
    for gamma in ("0", "0.9"):
        train("iql", tmp_path / gamma, f"{task} gamma={gamma}")
    assert_same(*(dict(load_policy(tmp_path / x).actor.state_dict()) for x in ("0", "0.9")))


def test_the_papers_preset_lowers_only_the_actors_rate(data, tmp_path):
    train("iql", tmp_path / "run", f"preset=paper {data}")
    optimizers = newest_checkpoint(tmp_path / "run")["parts"]["learner"]["optimizers"]
    rates = {name: float(x["param_groups"][0]["lr"]) for name, x in optimizers.items()}
    assert rates == pytest.approx({"critic": 3e-4, "value": 3e-4, "actor": 0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "set data.source"),
        ("env.id=CartPole-v1 data.source=x.npz", "needs continuous actions"),
        ("data.updates=0 critic.head=quantile", "Nothing in this run applies critic.head"),
        ("data.updates=0 preset=paper lr_schedule.optimizers=[alpha]", "names 'alpha'"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message, tmp_path, capsys):
    assert message in refusal(capsys, arguments("iql", tmp_path, settings))
