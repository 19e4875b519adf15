"""TorchRL's environments, and vector environments that step in tensors."""

import importlib

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.modules import (
    GRUModule,
    LSTMModule,
)

from tests import tensor_envs
from tests.collectors.test_any_policy import Tally
from tests.helpers import start_process, train
from tests.toys import Counter
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector, evaluate
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.errors import InputError, NonFiniteError
from trl_components.process.seeding import derive_seed

TENSOR_ENVS = {
    **{
        x: lambda x=x: tensor_envs.Vector(6, mode=x) for x in ("SAME_STEP", "NEXT_STEP", "DISABLED")
    },
    "TorchRL": tensor_envs.Native,
    "transformed": lambda: envs.TransformedEnv(tensor_envs.Native(), envs.InitTracker()),
}


@pytest.mark.parametrize("kind", TENSOR_ENVS)
def test_environments_of_tensors_give_true_steps_and_episodes(kind):
    collector = GymCollector(TENSOR_ENVS[kind], Tally(), frames_per_batch=24)
    replay = ReplayBuffer(ReplayStorage(99, n_step=9, gamma=1))
    for _ in range(3):
        replay.extend(collector.collect())
    rows = replay[:]
    rows, episodes = rows[rows["next", "done"][:, 0]], collector.pop_episodes()
    number, (time, target) = rows["collector", "traj_ids"] % 6, rows["observation"].T
    assert torch.equal(rows["next", "observation"][:, 0], 3.0 + number % 3)
    assert torch.equal(rows["next", "terminated"][:, 0], number % 2 == 0)
    torch.testing.assert_close(100 * rows["action"][:, 0], time + 1)
    assert torch.equal(target, number % 2 - 0.5) and len(episodes) == (time == 0).sum()
    assert sum(x.total_reward for x in episodes) == pytest.approx(
        rows[time == 0]["next", "reward"].sum().item()
    )
    scored = evaluate(TENSOR_ENVS[kind], Tally(), episodes=8)
    assert [episode.length for episode in scored.episodes] == [3, 4, 5, 3, 4, 5, 3, 4]
    assert scored.episodes[0].total_reward == pytest.approx(-1.56)


@pytest.mark.parametrize("count", [1, 2])
def test_a_transformed_gym_environment_with_one_hot_actions_and_a_primed_cell(count):
    cell = GRUModule(input_size=4, hidden_size=2, in_key="observation", out_key="seen")
    pick = TensorDictModule(lambda x: (x == x.amax(-1, keepdim=True)).long(), ["seen"], ["action"])
    policy = TensorDictSequential(cell, pick)

    def make():
        transforms = envs.InitTracker(), envs.StepCounter(5), cell.make_tensordict_primer()
        return envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.Compose(*transforms))

    steps = GymCollector(make, policy, frames_per_batch=7 * count, num_envs=count).collect()
    assert steps["action"].shape == (count, 7, 2)
    assert steps["step_count"][-1].flatten().tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert torch.equal(steps["next", "truncated"], steps["next", "step_count"] == 5)
    assert torch.equal(steps["is_init"], steps["step_count"] == 0)
    assert evaluate(make, policy, episodes=2).mean_return == 5


def test_a_batch_of_transformed_environments_gives_torchrls_own_rollout():
    cell = LSTMModule(3, 2, num_layers=2, in_key="observation", out_key="seen")
    policy = TensorDictSequential(
        cell, TensorDictModule(lambda x: x[..., :1], ["seen"], ["action"])
    )

    def make(limit):
        transforms = envs.InitTracker(), envs.StepCounter(limit), cell.make_tensordict_primer()
        env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.Compose(*transforms))
        return env.append_transform(envs.RewardSum())

    env, keys = envs.SerialEnv(2, [lambda: make(2), lambda: make(3)]), ["recurrent_state_c"]
    ours = GymCollector(env, policy, frames_per_batch=14, seed=0, policy_keys=keys).collect()
    env.set_seed(derive_seed(0))
    theirs, ours = env.rollout(7, policy, break_when_any_done=False), ours.exclude("collector")
    torch.testing.assert_close(ours.to_dict(), theirs.select(*ours.keys(True, True)).to_dict())


def test_an_environment_that_sets_only_terminated_or_truncated_is_reset():
    """`SerialEnv` leaves `done` false for it."""
    collector = GymCollector(envs.SerialEnv(2, lambda: tensor_envs.Native(2)), frames_per_batch=20)
    times = collector.collect()["observation"][..., 0].tolist()
    assert times == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]] * 2


def test_a_policy_that_reuses_or_changes_tensors_does_not_change_what_is_stored():
    calls = torch.zeros(1, 1)
    policy = TensorDictModule(
        lambda x: (x.zero_()[:, :1], calls.add_(1)), ["observation"], ["action", "calls"]
    )
    env = tensor_envs.Vector(1, mode="NEXT_STEP")
    steps = GymCollector(env, policy, frames_per_batch=3, policy_keys="calls").collect()[0]
    assert steps["observation"][:, 0].tolist() == [0, 1, 2]
    assert steps["next", "observation"][:, 0].tolist() == steps["calls"][:, 0].tolist() == [1, 2, 3]


def test_info_of_tensors_may_be_missing_at_some_steps_and_in_some_environments():
    class Costly(tensor_envs.Vector):
        def step(self, action):
            *step, info = super().step(action)
            if self.simulator.state[1, 0] == 2:
                info |= {"cost": torch.tensor([4.0, 5.0]), "_cost": torch.tensor([False, True])}
            if step[2].any():
                info["final_info"] = {"cost": torch.tensor([6.0, 9.0])}
            return *step, info

    def stored(keys):
        return GymCollector(Costly(2), frames_per_batch=6, info_keys=keys).collect()["next", "info"]

    assert stored({"cost": -1})["cost"].tolist() == [[-1, -1, 6], [-1, 5, -1]]
    optional = stored(["cost?"])
    assert (optional["cost"] * optional["_cost"]).tolist() == [[0, 0, 6], [0, 5, 0]]
    with pytest.raises(InputError, match="info has no 'cost'"):
        stored(["cost"])


def test_discrete_actions_of_a_torchrl_environment_are_seeded_and_checked():
    env = envs.GymEnv("CartPole-v1")
    first, second = (GymCollector(env, frames_per_batch=20, seed=0).collect() for _ in range(2))
    assert torch.equal(first["action"], second["action"])
    env = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    policy = TensorDictModule(lambda x: 0 * x[:, 0] + 0.7, ["observation"], ["action"])
    with pytest.raises(InputError, match=r"not in Discrete\(2\)"):
        GymCollector(env, policy, frames_per_batch=1).collect()


class SelfResetting(tensor_envs.Native):
    def _step(self, tensordict):
        step = super()._step(tensordict)
        self.simulator.reset((step["terminated"] | step["truncated"])[:, 0])
        return step.clone()


def resetting_natively():
    env = SelfResetting(2)
    env._torchrl_native_autoreset = True  # As Isaac Lab's wrapper sets it.
    return env


class Forgetful(tensor_envs.Vector):
    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize(
    "make", [lambda: SelfResetting(2, auto_reset=True), resetting_natively, lambda: Forgetful(2)]
)
def test_the_observation_before_stands_in_for_a_last_one_that_is_lost(make):
    with pytest.warns(match="gives no final_obs"):
        steps = GymCollector(make, frames_per_batch=10).collect()
    assert steps["observation"][..., 0].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert steps["next", "observation"][..., 0].tolist() == [[1, 2, 2, 1, 2], [1, 2, 3, 3, 1]]


def test_a_wrapped_vector_environment_that_spends_steps_on_resets_is_refused():
    """`GymEnv(num_envs=2)` builds one, with processes."""
    vector = gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode="Disabled")
    env = envs.GymWrapper(vector)
    vector.autoreset_mode = gym.vector.AutoresetMode.NEXT_STEP
    with pytest.raises(InputError, match="takes this vector environment's resets for steps"):
        GymCollector(env, frames_per_batch=2)


def test_a_first_state_from_torchs_generator_follows_the_seed_and_is_not_repeated():
    class Drawn(tensor_envs.Native):
        def _reset(self, tensordict):
            fresh = super()._reset(tensordict)
            return fresh.set("observation", torch.rand(1, 2))

    first, again, other = (
        GymCollector(Drawn(1), frames_per_batch=4, seed=seed).collect()["observation"][0, ::3, 1]
        for seed in (0, 0, 1)
    )
    assert first[0] == again[0] != other[0] and first[0] != first[1]


class Stateless(tensor_envs.Native):
    """As TorchRL allows, it starts from the state that `_reset` is given, if any."""

    def __init__(self, count, device):
        super().__init__(count, device)
        self.state_spec = self.observation_spec.clone()

    def _reset(self, tensordict):
        start = 0 * self.simulator.state
        given = start if tensordict is None else tensordict.get("observation", start)
        return TensorDict(observation=given, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.simulator.state.copy_(tensordict["observation"])
        return super()._step(tensordict).clone()


def compare_host_and_device():
    importlib.import_module("tests.pretend")

    def stacked(device):
        frames = envs.CatFrames(2, -1, in_keys=["observation"])
        transforms = envs.Compose(frames, envs.StepCounter(9), envs.RewardSum(), envs.InitTracker())
        return envs.TransformedEnv(tensor_envs.Native(2, device), transforms)

    def normalized(device):
        return envs.TransformedEnv(tensor_envs.Native(2, device), envs.VecNorm(["observation"]))

    for make in (lambda device: Stateless(2, device), stacked, normalized):
        here, there = (
            GymCollector(make(device), frames_per_batch=12, seed=0).collect().cpu().to_dict()
            for device in ("cpu", "pretend")
        )
        torch.testing.assert_close(there, here)


def test_a_simulator_on_a_device_gives_the_steps_that_it_gives_on_the_host():
    process = start_process(compare_host_and_device)
    process.join(300)
    process.kill()
    assert process.exitcode == 0, "See the captured stderr."


def test_a_dataset_from_many_environments_does_not_favour_short_episodes(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    train("td3", tmp_path / "run", "env.id=tests.tensor_envs:Native env.num_envs=6 total_steps=72")
    cli.main(["dataset", str(tmp_path / "run"), "played-v0", "--episodes", "12"])
    assert "Wrote 48 steps in 12 episodes" in capsys.readouterr().out


def test_a_bad_tensor_is_named():
    env = tensor_envs.Vector(2)
    collector = GymCollector(env, frames_per_batch=2)
    env.simulator.state[0, 1] = torch.nan
    with pytest.raises(NonFiniteError, match="'observation' of a step is not finite"):
        collector.collect()
    env.mode = "DISABLED"
    env.simulator.step = lambda action: (torch.zeros(2, 3), *torch.zeros(3, 2).bool())
    with pytest.raises(InputError, match=r"'observation' has shape \(2, 3\), not \(2, 2\)"):
        collector.collect()


@pytest.mark.parametrize("env", ["Native", "Vector env.native_vector=true"])
def test_a_recipe_learns_in_an_environment_of_tensors(env, tmp_path):
    settings = f"env.id=tests.tensor_envs:{env} env.num_envs=6 lr=0.01 eval.episodes=6 gamma=0"
    train("td3", tmp_path, f"{settings} total_steps=200")
    with pytest.warns(match="New episodes start"):
        cli.main(["resume", str(tmp_path), "total_steps=400"])
    raw = [{"observation": x} if env == "Native" else x for x in ([1, -0.5], [1, 0.5])]
    assert load_policy(tmp_path).act(raw).flatten() == pytest.approx([-0.5, 0.5], abs=0.2)


def test_a_function_may_return_a_transformed_environment(tmp_path):
    settings = "env.id=tests.tensor_envs:doubled_rewards env.kwargs.max_episode_steps=4"
    assert train("rainbow", tmp_path, settings)["eval_return"] == 8


def test_a_share_of_progress_among_tensors_is_not_taken_for_success():
    class Progress(tensor_envs.Vector):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "is_success": torch.full((self.num_envs,), 0.25)}

    with pytest.raises(InputError, match="true or false, and it is 0.25"):
        evaluate(Progress(2), Tally(), episodes=2)
