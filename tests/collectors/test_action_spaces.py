"""Any action space, from a policy's output to what `step` is given."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch.utils._pytree import tree_map_only
from torchrl.envs import GymWrapper

from tests.chooser import SPACES, Chooser
from trl_components.actions.choices import Choices
from trl_components.actions.masks import read_mask
from trl_components.actions.space import ActionSpace
from trl_components.collectors import GymCollector, evaluate
from trl_components.errors import InputError
from trl_components.modules import stochastic_actor
from trl_components.spaces import space_from_json, space_to_json

STARTS, SHAPES = st.integers(-5, 5), st.sampled_from([(1,), (3,), (2, 2)])
LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=STARTS),
    st.builds(spaces.MultiBinary, SHAPES),
    st.builds(
        lambda nvec, start: spaces.MultiDiscrete(nvec, start=np.full(np.shape(nvec), start)),
        st.sampled_from([[4], [2, 5, 3], [3, 3], [[2, 3], [4, 2]]]),
        STARTS,
    ),
    st.builds(
        lambda low, shape, dtype: spaces.Box(low + 0.1, low + 0.7, shape, dtype),
        STARTS,
        SHAPES | st.just(()),
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(lambda low: spaces.Box(low, low + 3, (2,), np.int16), STARTS),
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("bac"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


def actor_for(env):
    return stochastic_actor(env.observation_space, env.action_space, hidden=[8])


@settings(max_examples=80)
@given(NESTED, st.booleans())
def test_every_action_that_is_played_lies_in_its_space_and_obeys_its_mask(space, masked):
    env = Chooser(space, masked)
    actor = actor_for(env)
    options = {"frames_per_batch": 12, "init_random_frames": 4, "epsilon": 0.3, "seed": 0}
    stored = GymCollector(env, actor, **options).collect()["action"]
    assert stored.shape == (1, 12, *ActionSpace(space).shape)
    assert evaluate(env, actor, episodes=2).steps == 6


@given(NESTED)
def test_the_stored_form_loses_nothing(space):
    actions = ActionSpace(space_from_json(space_to_json(space)))
    assert actions.space == space
    space.seed(0)
    stored = actions.from_env(action := space.sample())
    again = actions.to_env(stored.numpy())
    assert spaces.flatten(space, again) == pytest.approx(spaces.flatten(space, action), abs=1e-6)
    if actions.sizes:
        choices = Choices(space)
        rebuilt = choices.action(choices.chosen_in(stored), choices.continuous_in(stored))
        assert rebuilt.tolist() == stored.tolist()
        assert choices.counts(choices.one_hot(stored)).eq(1).all()


def test_an_action_is_encoded_as_unit_numbers_and_then_one_hot_choices():
    encoded = Choices(SPACES["mixed"]).encode(torch.tensor([3, 0.5, 1, 0]))
    assert encoded.tolist() == [-0.5, 0, 0, 1, 0, 1, 1, 0]


def test_random_choices_are_uniform_among_the_legal_ones():
    class Fixed(Chooser):
        def _show(self):
            observation, _ = super()._show()
            return observation, {"action_mask": [1, 0, 1, 0, 1, 1, 1]}

    steps = GymCollector(Fixed("multi_discrete"), frames_per_batch=900, seed=0).collect()
    first, second = steps["action"][0].T
    assert (first - 5).bincount().tolist() == pytest.approx([450, 0, 450], abs=45)
    assert (second + 1).bincount().tolist() == pytest.approx([0, 300, 300, 300], abs=45)


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 1, 0]), [0, 1, 1, 1, 0]),
        (spaces.MultiDiscrete([2, 2]), np.array([[0, 1], [1, 0]]), [0, 1, 1, 0]),
        (spaces.MultiBinary(3), np.array([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), [True, False, True, True], [1, 0, 1, 1]),
        (SPACES["mixed"], {"gear": [0, 0, 1]}, [0, 0, 1, 1, 1, 1, 1]),
        (
            spaces.Tuple([spaces.Discrete(1)] * 11 + [spaces.Discrete(2)]),
            [[1]] * 11 + [[0, 1]],
            [1] * 11 + [0, 1],
        ),
    ],
)
def test_each_form_of_a_mask_gives_a_flag_for_each_option(space, mask, flags):
    assert read_mask(ActionSpace(space), mask, is_first=True).tolist() == flags


@pytest.mark.parametrize(
    ("space", "mask", "said"),
    [
        (spaces.MultiDiscrete([2, 3]), ([0, 1, 1], [1, 1]), "each of the 5 options"),
        (spaces.MultiDiscrete([3, 3]), np.ones((3, 2)), "each of the 6 options"),
        (spaces.MultiBinary(3), [1, 0, 1], "forces every bit"),
        (SPACES["mixed"], {"gaer": [0, 0, 1]}, "each of the 7 options"),
        (spaces.Discrete(2), [0, -np.inf], "each of the 2 actions"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(space, mask, said):
    with pytest.raises(InputError, match=said):
        read_mask(ActionSpace(space), mask, is_first=True)


class MaskInObservation(gym.Wrapper):
    def __init__(self):
        super().__init__(Chooser("multi_discrete", masked=True))
        masks = spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(4)])
        self.observation_space = spaces.Dict(cue=Chooser.observation_space, action_mask=masks)

    def reset(self, **options):
        cue, info = self.env.reset(**options)
        return {"cue": cue, **info}, {}

    def step(self, action):
        cue, *outcome, info = self.env.step(action)
        return {"cue": cue, **info}, *outcome, {}


class InTensors(gym.vector.VectorWrapper):
    def reset(self, **options):
        return tree_map_only(np.ndarray, torch.tensor, self.env.reset(**options))

    def step(self, action):
        result = self.env.step(tree_map_only(torch.Tensor, torch.Tensor.numpy, action))
        return tree_map_only(np.ndarray, torch.tensor, result)


def vector(make):
    return gym.vector.SyncVectorEnv([make] * 2)


@pytest.mark.parametrize(
    ("make", "batched"),
    [
        (MaskInObservation, lambda make: make),
        (MaskInObservation, lambda make: InTensors(vector(make))),
        (lambda: Chooser(masked=True), vector),
        (Chooser, lambda make: InTensors(vector(make))),
    ],
)
def test_batches_play_nested_actions_and_masks(make, batched):
    options = {"frames_per_batch": 40, "init_random_frames": 10, "num_envs": 2}
    collector = GymCollector(batched(make), actor_for(make()), **options)
    assert collector.collect()["action"].shape[:2] == (2, 20)
    assert len(collector.pop_episodes()) >= 10


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "mixed"])
@pytest.mark.parametrize("numbers", [False, True])
def test_torchrls_specs_are_played_as_numbers_or_one_hot(name, numbers):
    space = {
        "discrete": spaces.Discrete(3),
        "multi_discrete": spaces.MultiDiscrete([2, 3]),
        "mixed": spaces.Dict(gear=spaces.Discrete(3), pedal=spaces.Box(0, 1, (2,))),
    }[name]
    env = GymWrapper(Chooser(space), categorical_action_encoding=numbers)
    random = GymCollector(env, frames_per_batch=30)
    actor = actor_for(random)
    for collector in (random, GymCollector(env, actor, frames_per_batch=30)):
        counts = actor.choices.counts(actor.choices.one_hot(collector.collect()["action"]))
        assert counts.eq(1).all()


def fixed(**outputs):
    values = [torch.tensor([value]) for value in outputs.values()]
    keys = [tuple(name.split("__")) for name in outputs]
    return TensorDictModule(lambda _: tuple(values), ["observation"], keys)


def test_a_policy_may_write_the_parts_of_an_action_under_their_names():
    policy = fixed(action__gear=2, action__rest__0=[7.0], action__rest__1=[True, False])
    steps = GymCollector(Chooser(), policy, frames_per_batch=1).collect()
    assert steps["action"].flatten().tolist() == [2, 2, 1, 0]


@pytest.mark.parametrize("action", [[0.0, 1, 0, 0], [1.5, 1, 0, 0], [1.0, 1, 0, 2]])
@pytest.mark.parametrize("batched", [lambda make: make, lambda make: InTensors(vector(make))])
def test_a_choice_that_is_no_option_is_refused(action, batched):
    policy = TensorDictModule(lambda x: torch.tensor([action] * 2), ["observation"], ["action"])
    with pytest.raises(InputError, match="The policy chose"):
        GymCollector(batched(Chooser), policy, frames_per_batch=2, num_envs=2).collect()


def test_epsilon_follows_the_steps():
    policy, env = fixed(action=1), Chooser("discrete")
    collector = GymCollector(
        env, policy, frames_per_batch=800, seed=0, epsilon=lambda n: 0.4 * (n < 400)
    )
    early, late = collector.collect()["action"].view(2, -1) != 1
    assert early.float().mean() == pytest.approx(0.4 * 3 / 4, abs=0.06) and not late.any()


@pytest.mark.parametrize(
    ("space", "said"),
    [
        (spaces.Dict(word=spaces.Text(3)), "not Text"),
        (spaces.Tuple([spaces.Discrete(2, start=2**24)]), "must stay below"),
        (spaces.Dict(), "holds nothing"),
        (spaces.Box(0, 2**40, (1,), np.int64), "at most 1,000,000"),
    ],
)
def test_actions_that_cannot_be_held_are_refused(space, said):
    with pytest.raises(InputError, match=said):
        Choices(space)
