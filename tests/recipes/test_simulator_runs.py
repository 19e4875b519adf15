"""Runs in batched simulators, with bounds, repeats and separate inputs for actor and critics."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests import simulators, tensor_envs
from tests.helpers import SMALL, arguments, metrics, newest_checkpoint, refusal, summary, train
from trl_components import cli, load_policy
from trl_components.envs.toys.pendulums import Pendulums
from trl_components.errors import InputError
from trl_components.runs import export_policy
from trl_components.runs.files.trees import load_tree, save_tree

BATCH = "env.native_vector=true env.num_envs=3 round_steps=3"
ISAAC = f"env.id=tests.simulators:IsaacLab {BATCH} env.action_bounds=1"


class Groups(gym.Env):
    """Only `truth` tells the target, which is also the best action."""

    observation_space = gym.spaces.Dict(
        seen=gym.spaces.Box(-1, 1, (1,)), truth=gym.spaces.Dict(target=gym.spaces.Box(0, 99, (1,)))
    )
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.time = self.np_random.uniform(40, 60, 1), 0
        return {"seen": np.zeros(1), "truth": {"target": self.target}}, {}

    def step(self, action):
        self.time += 1
        shown = {"seen": np.full(1, self.time / 5), "truth": {"target": self.target}}
        return shown, 1.0, False, self.time == 5, {}


GROUPS = f"env.id={__name__}:Groups env.action_bounds=1"


def stored_rows(folder):
    storage = newest_checkpoint(folder)["parts"]["replay"]["storage"]
    return {tuple(path): column for path, column in storage["columns"]}


@pytest.mark.parametrize("recipe", ["sac", "td3", "td7"])
def test_the_actor_leaves_the_critics_group_alone_and_acts_without_it(recipe, tmp_path):
    train(recipe, tmp_path / "run", f"{ISAAC} normalize=true target_delay=10")
    cli.main(["resume", str(tmp_path / "run"), "total_steps=120"])
    policy, own = load_policy(tmp_path / "run"), np.array([1, 0.5], np.float32)
    action = policy.act({"policy": own})
    assert action == policy.act(own) == policy.act({"policy": own, "critic": 7 * own})
    assert export_policy(policy, tmp_path / "policy.pt2") == ["policy: float32 ['batch', 2]"]
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(own[None]))
    assert exported.item() == pytest.approx(action.item(), abs=1e-6)
    values = [policy.q_values({"policy": own, "critic": x * own}) for x in (100, 50)]
    assert (values[0] != values[1]).all()
    with pytest.raises(InputError, match="no entry 'critic'"):
        policy.q_values({"policy": own})


def test_each_network_reads_its_inputs_through_a_normaliser_of_its_own(tmp_path):
    train("sac", tmp_path, f"{GROUPS} actor.inputs=seen critic.inputs=[truth] normalize=true")
    weights = newest_checkpoint(tmp_path)["parts"]["learner"]["loss"]
    means = {x.split(".")[0]: weights[x].item() for x in weights if x.endswith("moments.0.mean")}
    assert means["actor_network"] == pytest.approx(0.4)
    assert means["qvalue_network"] == pytest.approx(stored_rows(tmp_path)["truth", "target"].mean())
    policy = load_policy(tmp_path)
    assert policy.act([{"seen": [0.2]}] * 3).shape == (3, 2)
    assert policy.q_values({"truth": {"target": [50]}}, [0, 0]).shape == (2,)


def test_memory_and_init_from_take_separate_inputs(tmp_path):
    settings = f"{GROUPS} memory.cell=gru memory.size=4 memory.window=2 memory.burn_in=0"
    train("td3", tmp_path / "a", f"{settings} actor.inputs=[seen]")
    train("td3", tmp_path / "b", f"{settings} init_from={tmp_path / 'a'}")
    assert load_policy(tmp_path / "b").in_keys == ["seen"]


def test_a_run_whose_actor_read_everything_before_inputs_were_stored_goes_on(tmp_path):
    train("sac", tmp_path, f"{ISAAC} actor.inputs=all")
    stored = load_tree(shutil.copy(tmp_path / "policy.safetensors", tmp_path / "copy"))
    del stored["interface"]["inputs"], stored["critics"]["inputs"]
    save_tree(tmp_path / "policy.safetensors", stored)
    train("sac", tmp_path / "next", f"{ISAAC} init_from={tmp_path}")
    assert load_policy(tmp_path / "next").in_keys == ["policy", "critic"]


def test_the_count_of_a_time_limit_is_no_input(tmp_path):
    settings = "env.id=tests.tensor_envs:Native env.num_envs=6 env.kwargs.max_episode_steps=2"
    train("sac", tmp_path, settings)
    policy = load_policy(tmp_path)
    assert policy.in_keys == ["observation"] and policy.q_values({"observation": [0, 0]}).size == 2
    assert stored_rows(tmp_path)["next", "observation"][:, 0].max() == 2


def test_bounds_and_repeats_hold_in_training_and_evaluation(tmp_path):
    settings = f"env.id={__name__}:Groups env.action_bounds=[[0,-3],[1,-2]] env.action_repeat=2"
    assert train("td3", tmp_path, settings)["eval_return"] == 5
    rows = stored_rows(tmp_path)
    assert rows["next", "reward"][:6, 0].tolist() == [2, 2, 1] * 2
    assert rows["action",].amin(0).tolist() == pytest.approx([0, -3], abs=0.1)
    assert rows["action",].amax(0).tolist() == pytest.approx([1, -2], abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"env.id={__name__}:Groups", "env.action_bounds=1 for -1 to 1"),
        (f"env.id={__name__}:Groups env.action_bounds=[[0,0,0],1]", "each of the 2 actions"),
        (f"env.id={__name__}:Groups env.action_bounds=[1,-1]", "a low and then a high end"),
        ("env.action_bounds=3", "within the environment's own"),
        (f"{GROUPS} actor.inputs=[sen]", "Did you mean 'seen'"),
        (f"{GROUPS} critic.inputs=[]", "critic.inputs"),
        (f"{ISAAC} env.single_instance=true eval.env.num_envs=2", "Leave out eval.env"),
        ("env.id=mjlab/Nothing", "mjlab"),
    ],
)
def test_bad_settings_are_named(settings, message, tmp_path, capsys):
    assert message in refusal(capsys, arguments("sac", tmp_path / "run", settings))


def test_a_simulator_that_opens_once_trains_evaluates_and_resumes(tmp_path, monkeypatch, capsys):
    def in_a_fresh_process(*argv):
        monkeypatch.setattr(simulators.OpensOnce, "made", 0)
        monkeypatch.setattr(simulators.OpensOnce, "played", [])
        cli.main([*map(str, argv)])

    settings = f"{ISAAC} env.single_instance=true eval.every=3 eval.episodes=3 control.every=60"
    in_a_fresh_process(*arguments("sac", tmp_path, settings.replace("IsaacLab", "OpensOnce")))
    # Evaluation is due at every step, and waits until the slowest copy has ended its episode.
    assert {x for x in simulators.OpensOnce.played[:-2] if x} <= {4, 5}
    assert sum("eval_return" in row for row in metrics(tmp_path)) == 7
    rows = stored_rows(tmp_path)
    assert (rows["next", "policy"] - rows["policy",]).unique(dim=0).tolist() == [[1, 0]]
    assert rows["policy",][:, 0].max() == 4
    in_a_fresh_process("resume", tmp_path, "total_steps=150")
    in_a_fresh_process("eval", tmp_path)
    assert f"Return {summary(tmp_path)['eval_return']:.2f} " in capsys.readouterr().out


def test_a_single_batch_of_arrays_takes_turns_too(tmp_path):
    settings = f"env.id=tests.simulators:InForeignArrays {BATCH} env.single_instance=true"
    train("td3", tmp_path, f"{settings} eval.every=3 replay.n_step=2")
    rows = stored_rows(tmp_path)
    assert (rows["next", "observation"] - rows["observation",]).unique(dim=0).tolist() == [[1, 0]]
    assert sum("eval_return" in row for row in metrics(tmp_path)) == 7


@pytest.mark.parametrize("env", [f"Vector {BATCH}", "Native env.num_envs=6"])
def test_a_simulator_is_built_twice_in_a_run(env, tmp_path, monkeypatch):
    built, build = [], tensor_envs.Simulator.__init__
    monkeypatch.setattr(tensor_envs.Simulator, "__init__", lambda *x: built.append(build(*x)))
    settings = "eval.every=30 eval.episodes=2 control.every=30 control.episodes=1 memory.cell=gru"
    train("sac", tmp_path, f"env.id=tests.tensor_envs:{env} {settings} memory.size=4")
    assert len(built) == 2 and sum("eval_return" in row for row in metrics(tmp_path)) > 2


def test_flashsac_trains_on_many_copies(tmp_path):
    settings = f"preset=flashsac env.id=trl/Pendulums-v0 env.native_vector=true {SMALL}"
    settings += " warmup_steps=1024 total_steps=6144 replay.capacity=4000"
    assert train("sac", tmp_path, settings)["updates"] == 10


def test_the_toy_pendulums_are_gymnasium_s():
    ours, theirs = Pendulums(1), gym.make("Pendulum-v1")
    (x, y, speed), _ = ours.reset(seed=0)[0][0].tolist(), theirs.reset(seed=0)
    theirs.unwrapped.state = np.array([np.arctan2(y, x), speed])
    for action in np.random.default_rng(0).uniform(-3, 3, (20, 1)).astype(np.float32):
        found, expected = ours.step(torch.tensor(action[None])), theirs.step(action)
        assert [*found[0][0], *found[1]] == pytest.approx([*expected[0], expected[1]], abs=1e-3)


@pytest.mark.slow
def test_real_mjlab_gives_its_groups_and_bounds(tmp_path):
    pytest.importorskip("mjlab")
    settings = "env.id=mjlab/Mjlab-Cartpole-Balance env.num_envs=2 eval.max_steps=20"
    with pytest.warns(match="cut at the cap"):
        assert 0 < train("sac", tmp_path, settings)["eval_return"] <= 1
    policy = load_policy(tmp_path)
    assert policy.in_keys == ["actor"] and policy.action_space == gym.spaces.Box(-1, 1, (1,))


def test_td7_trains_an_embedding_of_the_actor_s_own_inputs(tmp_path):
    def first_layers(steps):
        train("td7", tmp_path / str(steps), f"{ISAAC} target_delay=5 total_steps={steps}")
        weights = newest_checkpoint(tmp_path / str(steps))["parts"]["learner"]["loss"]
        return [
            weights[f"{x}.f.0.weight"]
            for x in ("embedding.of_actor", "actor_network.net.embedding")
        ]

    (early, _), (late, handed_on) = first_layers(60), first_layers(75)
    assert late.shape == (16, 2) and not torch.equal(early, late) and torch.equal(late, handed_on)


def test_a_start_or_data_from_a_run_with_other_inputs_or_repeats_is_refused(tmp_path, capsys):
    train("sac", base := tmp_path / "base", f"{ISAAC} critic.inputs=critic")
    assert "Only the critics read critic." in capsys.readouterr().out
    for settings, message in {
        f"init_from={base} critic.inputs=policy": "the critic reads ['critic']",
        f"init_from={base} actor.inputs=critic": "the actor reads ['policy']",
        f"data.source={base} env.action_repeat=2": "has env.action_repeat=1",
    }.items():
        assert message in refusal(capsys, arguments("sac", tmp_path / "a", f"{ISAAC} {settings}"))


def playground(num_envs):
    return simulators.Playground(num_envs)


def test_a_torchrl_batch_gets_a_time_limit_and_its_cut_episodes_no_mean(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    settings = f"env.id={__name__}:playground {BATCH} env.kwargs.max_episode_steps=4"
    with pytest.warns(match="restarts every copy"):
        train("sac", tmp_path / "run", f"{settings} actor.inputs=all")
    inputs = export_policy(load_policy(tmp_path / "run"), tmp_path / "policy.pt2")
    assert [line.split(":")[0] for line in inputs] == ["observation", "step_count"]
    cli.main(["dataset", str(tmp_path / "run"), "played-v0"])
    assert "22 of them were cut when another copy was reset." in capsys.readouterr().out
