"""Policies with further outputs, or with a state."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import data as specs
from torchrl import envs
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    MultiStepActorWrapper,
    OrnsteinUhlenbeckProcessModule,
    RandomPolicy,
    set_recurrent_mode,
)

from tests import tensor_envs
from tests.toys import Counter
from trl_components.collectors import GymCollector, evaluate
from trl_components.errors import InputError


def test_further_outputs_are_stored_beside_the_action_that_they_describe():
    policy = TensorDictModule(lambda x: (x + 5, -x), ["observation"], ["action", "value"])
    steps = GymCollector(Counter, policy, frames_per_batch=4, policy_keys=["value"]).collect()[0]
    assert steps["value"].flatten().tolist() == [0, -1, -2, 0]
    assert steps["action"].flatten().tolist() == [5, 6, 7, 5]
    with pytest.raises(InputError, match="policy_keys names 'valeu'"):
        GymCollector(Counter, policy, frames_per_batch=4, policy_keys=["valeu"]).collect()
    with pytest.raises(InputError, match="with warm-up or noise"):
        GymCollector(Counter, policy, frames_per_batch=4, policy_keys="value", exploration_noise=1)
    with pytest.raises(InputError, match="policy_keys needs a policy"):
        GymCollector(Counter, frames_per_batch=4, policy_keys="is_init")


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


def test_a_chunk_of_actions_is_played_out_until_the_episode_ends():
    plan = TensorDictModule(
        lambda x: x[:, None] / 100 + torch.tensor([[0], [0.001]]), ["observation"], ["action"]
    )
    policy = MultiStepActorWrapper(plan, n_steps=2)
    steps = GymCollector(limited([3, 9]), policy, frames_per_batch=10, num_envs=2).collect()
    assert (1000 * steps["action"][..., 0]).round().tolist() == [
        [0, 1, 20, 0, 1],
        [0, 1, 20, 21, 40],
    ]


@pytest.mark.parametrize("env", [Counter, lambda: envs.GymWrapper(Counter())])
def test_a_prediction_never_replaces_the_observation_and_first_steps_can_be_marked(env):
    predicting = TensorDictModule(
        lambda x: (x / 100, x + 9), ["observation"], ["action", ("next", "observation")]
    )
    plain = TensorDictModule(lambda x: x / 100, ["observation"], ["action"])
    for policy in (predicting, plain):
        steps = GymCollector(env, policy, frames_per_batch=4, policy_keys="is_init").collect()
        assert steps["action"].flatten().tolist() == pytest.approx([0, 0.01, 0.02, 0])
        assert steps["is_init"].flatten().tolist() == [True, False, False, True]


@pytest.mark.parametrize("policy", [torch.zeros_like, torch.nn.Identity(), RandomPolicy()])
def test_a_policy_without_keys_is_refused(policy):
    for use in (evaluate, lambda *given: GymCollector(*given, frames_per_batch=1)):
        with pytest.raises(InputError, match="must be a TensorDictModule"):
            use(Counter, policy)


def test_a_module_that_names_only_its_inputs_is_a_policy():
    class Plain(torch.nn.Module):
        in_keys = ("observation",)

        def forward(self, batch):
            return batch.set("action", batch["observation"][..., :1] / 2)

    steps = GymCollector("Pendulum-v1", Plain(), frames_per_batch=3).collect()
    assert torch.equal(steps["action"], steps["observation"][..., :1] / 2)
