"""Further outputs, recurrent state, and environments that step in tensors."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import data as specs
from torchrl import envs
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    RandomPolicy,
    set_recurrent_mode,
)

from tests import tensor_envs
from tests.helpers import train
from tests.toys import Counter
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector, evaluate
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.errors import InputError, NonFiniteError
from trl_components.seeding import derive_seed


def test_further_outputs_are_stored_beside_the_action_that_they_describe():
    policy = TensorDictModule(lambda x: (x + 5, -x), ["observation"], ["action", "value"])
    steps = GymCollector(Counter, policy, frames_per_batch=4, policy_keys=["value"]).collect()[0]
    assert steps["value"].flatten().tolist() == [0, -1, -2, 0]
    assert steps["action"].flatten().tolist() == [5, 6, 7, 5]
    with pytest.raises(InputError, match="policy_keys names 'valeu'"):
        GymCollector(Counter, policy, frames_per_batch=4, policy_keys=["valeu"]).collect()
    with pytest.raises(InputError, match="with warm-up or noise"):
        GymCollector(Counter, policy, frames_per_batch=4, policy_keys="value", exploration_noise=1)


def test_torchrls_ppo_learns_cartpole_on_our_collector():
    from examples.ppo import train

    assert train() >= 450


def limited(limits):
    made = iter(limits)
    return lambda: Counter(next(made))


def recurrent(kind):
    """In this mode, which is for training, a cell would take two environments for two steps."""
    cell = kind(1, 3, in_key="observation", out_key="seen", default_recurrent_mode=True)
    return TensorDictSequential(cell, TensorDictModule(torch.nn.Linear(3, 1), ["seen"], ["action"]))


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_torchrls_cells_start_anew_in_each_environment_on_its_own(kind, mode):
    policy, make = recurrent(kind), limited([2, 3])
    source = make if mode is None else gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    collector = GymCollector(source, policy, frames_per_batch=4, num_envs=2, policy_keys=["seen"])
    steps = torch.cat([collector.collect() for _ in range(4)], 1)
    assert torch.equal(steps["is_init"], steps["observation"] == 0)
    whole = steps[1:, :3].select("observation", "is_init")
    with set_recurrent_mode(True):
        expected = policy(whole)["seen"][0]
    torch.testing.assert_close(steps["seen"], expected[steps["observation"][..., 0].long()])


class Tally(TensorDictModule):
    """Its action is a hundredth of the steps that it remembers."""

    def __init__(self):
        super().__init__(lambda: None, [], [])
        self.in_keys, self._out_keys_apparent = ["observation"], ["action", ("next", "count")]

    def forward(self, batch):
        count = batch.get("count", torch.zeros(len(batch), 1)) + 1
        return batch.update({"action": count / 100, ("next", "count"): count})


def test_state_survives_a_resume_and_evaluation_has_its_own():
    policy, env = Tally(), Counter(5)
    first = GymCollector(lambda: Counter(5), policy, frames_per_batch=2, seed=0)
    first.collect()
    evaluate(env, policy, episodes=2)
    assert [round(100 * float(action[0])) for action in env.seen] == [1, 2, 3, 4, 5] * 2
    second = GymCollector(lambda: Counter(5), policy, frames_per_batch=2, seed=1)
    second.load_state_dict(first.state_dict())
    for collector in (first, second):
        assert (100 * collector.collect(4)["action"]).round().flatten().tolist() == [3, 4, 5, 1]


class Adder(torch.nn.Module):
    def forward(self, total):
        return total / 100, total + 1


class PrimedAdder(Adder):
    def make_tensordict_primer(self):
        specs_of_state = {"total": specs.Unbounded((1,))}
        return envs.TensorDictPrimer(specs_of_state, default_value=7.0, expand_specs=True)


@pytest.mark.parametrize("place", ["policy", "environment"])
def test_a_state_starts_as_its_primer_says(place):
    def collect(env, module):
        policy = TensorDictModule(module, ["total"], ["action", ("next", "total")])
        return GymCollector(env, policy, frames_per_batch=5, policy_keys="total").collect()

    primed = envs.TransformedEnv(tensor_envs.Native(1), PrimedAdder().make_tensordict_primer())
    steps = collect(Counter, PrimedAdder()) if place == "policy" else collect(primed, Adder())
    assert steps["total"].flatten().tolist() == [7, 8, 9, 7, 8]
    torch.testing.assert_close(100 * steps["action"], steps["total"])
    with pytest.raises(InputError, match=r"state \['total'\].*make_tensordict_primer"):
        collect(Counter, Adder())


def test_ornstein_uhlenbeck_noise_goes_on_until_the_episode_ends():
    noise = OrnsteinUhlenbeckProcessModule(
        specs.Bounded(-1, 1, (1,)), theta=1, mu=0.08, sigma=0, dt=0.5, eps_end=1
    )
    policy = TensorDictSequential(
        TensorDictModule(torch.zeros_like, ["observation"], ["action"]), noise
    )
    actions = GymCollector(Counter, policy, frames_per_batch=4).collect()["action"]
    assert actions.flatten().tolist() == pytest.approx([0.04, 0.06, 0.07, 0.04])
    assert evaluate(Counter, policy, episodes=1).mean_return == 3


def test_a_prediction_never_replaces_the_observation_and_first_steps_can_be_marked():
    predicting = TensorDictModule(
        lambda x: (x / 100, x + 9), ["observation"], ["action", ("next", "observation")]
    )
    plain = TensorDictModule(lambda x: x / 100, ["observation"], ["action"])
    for policy in (predicting, plain):
        steps = GymCollector(Counter, policy, frames_per_batch=4, policy_keys="is_init").collect()
        assert steps["action"].flatten().tolist() == pytest.approx([0, 0.01, 0.02, 0])
        assert steps["is_init"].flatten().tolist() == [True, False, False, True]


@pytest.mark.parametrize("policy", [torch.zeros_like, torch.nn.Identity(), RandomPolicy()])
def test_a_policy_without_keys_is_refused(policy):
    for use in (evaluate, lambda *given: GymCollector(*given, frames_per_batch=1)):
        with pytest.raises(InputError, match="must be a TensorDictModule"):
            use(Counter, policy)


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
