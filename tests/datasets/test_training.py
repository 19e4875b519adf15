"""Learning from logged data."""

import numpy as np
import pytest
import torch
import torchrl.objectives as stock
from tensordict.nn import TensorDictModule

from tests import helpers
from tests.helpers import (
    arguments,
    assert_same_run,
    box,
    episode,
    metrics,
    refusal,
    train,
    transitions,
)
from tests.objectives.test_against_torchrl import critic
from tests.recipes.test_own_goals import relabelled
from tests.toys import Corridor
from trl_components import cli, load_policy, modules, objectives
from trl_components.data import MixedBuffer, PrioritySampler, ReplayStorage
from trl_components.reports.grouping import group_runs
from trl_components.reports.reading import read_runs
from trl_components.training import Learner


@pytest.mark.parametrize("wrap", [lambda loss: loss, objectives.FinetuneLoss])
def test_the_imitation_loss_by_hand(wrap):
    actor = modules.DeterministicActor(box(3), box(2, 2), hidden=[])
    critics = modules.CriticEnsemble(box(3), box(2, 2), hidden=[])
    with torch.no_grad():  # pi is 0.5 of each bound, and Q is the observation's first number.
        actor.net[0].weight.zero_(), actor.net[0].bias.fill_(np.arctanh(0.5))
        critics.net[0].weight.zero_()[:, 0] = 1
        critics.net[0].bias.zero_()
    batch = transitions(3)
    batch["observation"][:, 0] = torch.tensor([4.0, -1, 3])
    batch["action"] = torch.tensor([[1.0, -1], [2, 2], [0, 0]])
    loss = objectives.ImitationLoss(wrap(objectives.TD3Loss(actor, critics)), 0.4)
    assert loss(batch)["loss_actor"].item() == pytest.approx(-6 / 8 + 0.4 * (0.5 + 0.25 + 0.25) / 3)
    batch["collector", "is_logged"] = torch.tensor([True, True, False])
    outputs = loss(batch)
    assert outputs["imitation"] == pytest.approx(0.375)
    assert outputs["loss_actor"].item() == pytest.approx(-0.6)
    actors = helpers.names_under(loss, "main.actor", "main.main.actor")
    assert helpers.reached(outputs["loss_actor"], loss) == actors
    batch["collector", "is_logged"].zero_()
    assert loss(batch)["loss_actor"].item() == pytest.approx(-0.75)


def test_it_composes_with_torchrls_own_loss():
    actor = TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["action"])
    main, batch = stock.DDPGLoss(actor, critic()), transitions(5)
    loss = objectives.ImitationLoss(main, 2.0, normalize=False, action_spec=box(2))
    error = (actor.module(batch["observation"]) - batch["action"]).square().mean()
    added = loss(batch.clone())["loss_actor"] - main(batch.clone())["loss_actor"]
    torch.testing.assert_close(added, 2 * error)
    assert (
        torch.autograd.grad(added, main.actor_network_params["module", "bias"])[0].abs().min()
        > 1e-4
    )


@pytest.mark.parametrize(("share", "rows"), [(0.5, 4), (0.25, 2), (0.01, 1), (0, 0), (1, 8)])
def test_every_batch_has_its_share_of_logged_rows(share, rows):
    own, logged = (ReplayStorage(size, n_step=2, gamma=0.5) for size in (9, 3))
    options = {"logged_storage": logged, "sampler": PrioritySampler(9)}
    replay = MixedBuffer(own, episode([8, 8, 8]), batch_size=8, share=share, **options)
    assert next(replay.batches(1))["collector", "is_logged"].all()
    replay.extend(episode([-2, -2, -2], start=50))
    for batch in (*replay.batches(5), replay.sample()):
        is_logged = batch["collector", "is_logged"]
        assert is_logged.sum() == rows and torch.equal(is_logged, batch["index"] < 0)
        expected = torch.where(is_logged, 8, -2) * (0.5 + batch["steps_to_next_obs"] / 2)
        assert torch.equal(batch["next", "reward"][:, 0], expected)
        replay.update_priority(batch["index"], torch.rand(8))


def test_shuffled_rows_get_a_warning_where_the_order_matters():
    rows = torch.cat([episode([1], traj=number) for number in range(4)])
    own, logged = (ReplayStorage(4, n_step=2, gamma=0.5) for _ in range(2))
    with pytest.warns(match="do not go on from the row before"):
        MixedBuffer(own, rows, batch_size=2, logged_storage=logged)


def demonstrations(path, episodes=30):
    """Of `Corridor`, by someone who goes right, unsteadily."""
    env, chance, rows = Corridor(), np.random.default_rng(0), []
    for _ in range(episodes):
        observation, is_over = env.reset()[0], False
        while not is_over:
            action = np.clip(chance.normal(0.7, 0.3, 1), -1, 1)
            following, reward, ended, cut, _ = env.step(action)
            rows.append((observation, action, reward, following, ended, cut))
            observation, is_over = following, ended or cut
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return path


def test_thirty_demonstrations_solve_a_sparse_task_that_sac_alone_does_not(tmp_path):
    task = "env.id=tests.toys:Corridor hidden=[32] batch_size=64 lr=0.003 tau=0.1 gamma=0.95"
    data, online = (
        f"data.source={demonstrations(tmp_path / 'data.npz')}",
        "alpha.init=0.01 total_steps=600",
    )
    assert train("sac", tmp_path / "alone", f"{task} {online}")["eval_success"] == 0
    assert train("sac", tmp_path / "mixed", f"{task} {online} {data}")["eval_success"] == 1
    offline = "preset=bc total_steps=0 data.updates=200 eval.every=100 checkpoint.every=100"
    result = train("td3", tmp_path / "offline", f"{task} {data} {offline}")
    assert (result["eval_success"], result["env_steps"], result["updates"]) == (1, 0, 200)
    assert [row["updates"] for row in metrics(tmp_path / "offline") if "eval_return" in row] == [
        100,
        200,
    ]
    mean = load_policy(tmp_path / "offline").actor.encoder.normalizer.moments[0].mean
    assert mean.item() == pytest.approx(np.load(tmp_path / "data.npz")["observations"].mean())


def test_resuming_is_exact_in_and_after_pre_training_and_refused_if_the_data_changes(
    tmp_path, capsys
):
    data = demonstrations(tmp_path / "data.npz", 3)
    settings = (
        f"env.id=tests.toys:Corridor data.source={data} bc_weight=1 normalize=true log.every=10"
    )
    settings += " normalize_rewards=std replay.prioritized=true"
    assert train("sac", tmp_path / "whole", f"{settings} data.updates=30")["updates"] == 80
    train("sac", tmp_path / "parts", f"{settings} data.updates=20 total_steps=0")
    moved = data.rename(tmp_path / "moved.npz")
    for change in (f"data.updates=30 total_steps=70 data.source={moved}", "total_steps=100"):
        cli.main(["resume", str(tmp_path / "parts"), *change.split()])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert "data.updates cannot change" in refusal(
        capsys, ["resume", tmp_path / "parts", "data.updates=40"]
    )
    demonstrations(moved, 4)
    assert "logged data has changed" in refusal(capsys, ["resume", tmp_path / "parts"])


@pytest.mark.parametrize(
    ("recipe", "settings", "logged", "each", "targets"),
    [
        ("td3", "preset=bc total_steps=0 data.updates=4", 16, 2, 2),
        ("sac", "preset=rlpd total_steps=2 warmup_steps=0 round_steps=1", 8, 20, 1),
    ],
)
def test_the_presets_update_as_published(
    recipe, settings, logged, each, targets, tmp_path, monkeypatch
):
    update, seen = Learner.update, []

    def watched(learner, batch):
        main = getattr(learner.loss, "main", learner.loss)
        parts = main.actor_network_params, main.target_qvalue_network_params
        before = [part.data.clone() for part in parts]
        outputs = update(learner, batch)
        moved = [bool((part.data != old).any()) for part, old in zip(parts, before, strict=True)]
        seen.append((batch["collector", "is_logged"].sum().item(), *moved))
        return outputs

    monkeypatch.setattr(Learner, "update", watched)
    data = f"env.id=tests.toys:Corridor data.source={demonstrations(tmp_path / 'data.npz', 3)}"
    train(recipe, tmp_path / "run", f"{data} {settings}")
    rows, actor_moved, targets_moved = zip(*seen, strict=True)
    assert rows == (logged,) * 2 * each
    assert (sum(actor_moved), sum(targets_moved)) == (2, 2 * each // targets)


def test_data_does_not_move_the_statistics_of_a_trained_policy(tmp_path):
    task = "env.id=tests.toys:Corridor normalize=true"
    train("td3", tmp_path / "first", f"{task} total_steps=60")
    data = f"data.source={demonstrations(tmp_path / 'data.npz')} data.updates=1 total_steps=0"
    train("td3", tmp_path / "second", f"{task} {data} lr=1e-12 init_from={tmp_path / 'first'}")
    places = np.float32([[0.1], [0.9]])
    first, second = (load_policy(tmp_path / name).act(places) for name in ("first", "second"))
    np.testing.assert_allclose(second, first, atol=1e-6)


def test_after_pre_training_the_policy_collects_and_not_chance(tmp_path):
    data = (
        f"data.source={demonstrations(tmp_path / 'data.npz')} data.updates=100 bc_weight=9 lr=0.01"
    )
    train("td3", tmp_path / "run", f"env.id=tests.toys:Corridor {data} total_steps=50")
    assert metrics(tmp_path / "run")[-1]["train_success"] == 1


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("goal_sac", "env.id=tests.odd_envs:Walk her.ends_on_success=false replay.n_step=2"),
        ("language_sac", "env.id=tests.toys:Signpost-v0 env.num_envs=1 round_steps=10"),
        ("sac", "env.id=tests.odd_envs:Sampled env.kwargs.space=gray trunk=canonical"),
        ("sac", "preset=rlpd updates_per_step=1 policy_delay=2"),
        ("td3", "memory.cell=gru memory.size=4 memory.window=4 memory.burn_in=1"),
        ("td7", "replay.n_step=2"),
        ("iql", "data.updates=0 memory.cell=gru memory.size=4 memory.window=4 memory.burn_in=1"),
        ("rainbow", "env.id=tests.odd_envs:Board env.kwargs.mask_in=info v_min=0"),
    ],
)
def test_a_runs_replay_feeds_every_kind_of_training(recipe, settings, tmp_path):
    train(recipe, tmp_path / "source", f"{settings} total_steps=60")
    data = f"data.source={tmp_path / 'source'} data.updates=3 total_steps=60"
    imitation = "" if recipe == "rainbow" else "bc_weight=1"
    assert train(recipe, tmp_path / "run", f"{settings} {data} {imitation}")["updates"] > 3


@pytest.mark.parametrize("env", ["tests.odd_envs:Walk", "tests.odd_envs:WordyWalk"])
def test_logged_goals_are_relabelled_and_keep_their_costs(env, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    train("goal_sac", tmp_path / "run", f"env.id={env} total_steps=60")
    cli.main(["dataset", str(tmp_path / "run"), "walk-v0"])
    sources = str(tmp_path / "run"), "walk-v0"
    batch = torch.cat([relabelled(env, **{"data.source": x, "data.share": 1})[1] for x in sources])
    place, goal = batch["next", "achieved_goal"], batch["desired_goal"]
    assert (goal > 0).all() and batch["collector", "is_logged"].all()
    assert torch.equal(batch["next", "reward"], -(place != goal).float() - 10 * (place == 3))


def test_data_without_the_info_that_judges_goals_is_named_and_refused(tmp_path):
    train("sac", tmp_path, "env.id=tests.odd_envs:Walk total_steps=60")
    with pytest.warns(match="has no infos/bump"), pytest.raises(ValueError, match="A step paid"):
        relabelled("tests.odd_envs:Walk", **{"data.source": str(tmp_path)})


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("td3", "preset=bc", "set data.source"),
        ("sac", "total_steps=0", "offline training"),
        ("sac", "bc_weight=1", "Nothing in this run applies bc_weight"),
        ("sac", "env.id=Pendulum-v1 data.source=x.npz data.share=0", "would not be used"),
        ("vaml", "data.source=x.npz", "neither data.source"),
    ],
)
def test_settings_that_need_data_or_take_none(recipe, settings, message, tmp_path, capsys):
    assert message in refusal(capsys, arguments(recipe, tmp_path, settings))


def test_words_of_the_data_follow_those_of_the_run_that_it_starts_from(tmp_path):
    task = "env.id=tests.toys:Signpost-v0"
    train("language_sac", tmp_path / "first", task)
    observations = {"place": np.zeros((4, 1)), "order": np.array(["drive east"] * 4)}
    np.savez(
        tmp_path / "data.npz",
        **{f"observations/{key}": x for key, x in observations.items()},
        actions=np.ones((4, 1)),
        rewards=np.ones(4),
        terminals=np.ones(4),
        timeouts=np.zeros(4),
    )
    start = f"init_from={tmp_path}/first data.source={tmp_path}/data.npz"
    train("language_sac", tmp_path / "second", f"{task} {start}")
    words = load_policy(tmp_path / "second").vocabulary.state_dict()["words"]
    assert words == ["go", "left", "right", "drive", "east"]


@pytest.mark.parametrize("capacity", [300, 73])
def test_the_mean_return_of_a_replay_is_of_its_whole_episodes(
    capacity, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    settings = "env.id=tests.objectives.test_support:Wage env.kwargs.pay=2 env.num_envs=3"
    train(
        "td3",
        tmp_path / "run",
        f"{settings} round_steps=6 total_steps=96 replay.capacity={capacity}",
    )
    cli.main(["dataset", str(tmp_path / "run"), "wage-v0"])
    assert "Their mean return is 10.00." in capsys.readouterr().out


def test_a_report_tells_apart_the_data_that_one_path_has_held(tmp_path):
    rows = np.arange(20.0)[:, None].repeat(3, 1) / 40
    arrays = {"observations": rows, "next_observations": rows + 1 / 40, "actions": rows[:, :1]}
    for seed, reward in enumerate((0, 0, 100)):
        paid = {"rewards": np.full(20, reward), "terminals": np.zeros(20)}
        np.savez(tmp_path / "data.npz", **arrays, **paid)
        offline = f"data.source={tmp_path / 'data.npz'} data.updates=2 total_steps=0 seed={seed}"
        train("td3", tmp_path / f"runs/{seed}", offline)
    for ignore, seeds in (([], [[0, 1], [2]]), (["data.source"], [[0, 1, 2]])):
        groups = group_runs(read_runs([tmp_path / "runs"], {}, ignore, None))
        assert [[run.seed for run in group.runs] for group in groups] == seeds
