"""Further outputs, recurrent state, and environments that step in tensors."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from tests import tensor_envs
from tests.helpers import train
from tests.toys import Counter
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector, evaluate
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.errors import InputError, NonFiniteError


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
    cell = kind(input_size=1, hidden_size=3, in_key="observation", out_key="seen")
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


def test_a_bad_tensor_is_named():
    env = tensor_envs.Vector(2)
    collector = GymCollector(env, frames_per_batch=2)
    env.simulator.state[0, 1] = torch.nan
    with pytest.raises(NonFiniteError, match="'reward' of a step is not finite"):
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
