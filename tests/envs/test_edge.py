"""What environments return, on its way into workspaces and replay."""

import collections
import enum
import functools
import operator

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import odd_envs
from tests.odd_envs import Reusing, Scripted, sample_at
from trl_components import load_policy, modules
from trl_components.collectors import GymCollector, evaluate
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.envs.edge import Edge, Wanted
from trl_components.envs.make import make_env, make_native_vector
from trl_components.errors import InputError
from trl_components.runs.policies.saving import save_policy

BYTES = spaces.Box(0, 255, (4, 4, 3), np.uint8)
FOUR = spaces.Discrete(4)
MODES = list(gym.vector.AutoresetMode)


def sources(make):
    """The same environment, as each path in one process plays it."""
    return [make, *(gym.vector.SyncVectorEnv([make], autoreset_mode=mode) for mode in MODES)]


def test_a_reward_and_a_flag_that_reset_clears_are_stored_as_step_gave_them():
    steps = GymCollector(odd_envs.Lever, frames_per_batch=20, seed=0).collect()[0]
    assert steps["next", "reward"].flatten().tolist() == steps["action"].tolist()
    assert steps["action"].any() and steps["next", "terminated"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": BYTES, "observe": lambda t: np.full((4, 4, 3), 0.5)}, r"'pixels'.*0\.5.*uint8"),
        ({"space": BYTES, "observe": lambda t: np.full((4, 4, 3), 256)}, "from 0 to 255"),
        ({"space": spaces.Discrete(3), "observe": lambda t: t}, r"is 3, .*outside.*Discrete\(3\)"),
        ({"space": spaces.Discrete(3), "observe": lambda t: t / 2}, "0.5, which is not whole"),
        ({"observe": lambda t: np.zeros(3)}, r"shape \(3,\), not \(2,\)"),
        ({"observe": lambda t: None}, "not an array of numbers"),
        ({"space": spaces.Dict(a=BYTES), "observe": lambda t: {"b": 0}}, "no entry 'a'"),
        ({"pay": lambda t: np.ones(2)}, r"reward must be one number, and it is array\(\[1., 1.\]"),
        ({"pay": lambda t: None if t == 2 else 0}, "reward must be one number, and it is None"),
        ({"tell": lambda t: {"success": np.ones(2)}}, r"info\['success'\] must be true or false"),
        ({"tell": lambda t: {"success": 0.2}}, r"true or false, and it is 0.2.*success rate"),
        ({"tell": lambda t: {"success": -1}}, "true or false, and it is -1"),
        (
            {"actions": FOUR, "tell": lambda t: {"action_mask": np.ones(4)} if t else {}},
            "reset's has none",
        ),
        ({"tell": lambda t: None}, "info must be a dict"),
    ],
)
def test_what_cannot_be_stored_rightly_is_named_in_training_and_evaluation(options, message):
    with pytest.raises(InputError, match=message):
        GymCollector(Scripted(**options), frames_per_batch=5).collect()
    with pytest.raises(InputError, match=message):
        evaluate(Scripted(**options), None)


@pytest.mark.parametrize(
    ("name", "message"), [("FourValues", "step.*terminated, truncated"), ("NoSeed", "reset.*seed")]
)
def test_the_old_interface_is_named(name, message):
    for source in (getattr(odd_envs, name), f"tests.odd_envs:{name}"):
        with pytest.raises(InputError, match=message):
            GymCollector(source, frames_per_batch=5).collect()


def test_subprocesses_store_what_one_process_does_whatever_else_info_holds():
    options = {"frames_per_batch": 8, "num_envs": 2, "seed": 0, "info_keys": ["cost", "luck"]}
    collectors = [GymCollector(odd_envs.Handle, subprocesses=x, **options) for x in (False, True)]
    one, several = (collector.collect() for collector in collectors)
    collectors[1].set_seed(0)
    luck = "next", "info", "luck"  # It comes from NumPy's global generator.
    assert torch.equal(collectors[1].collect()[luck], several[luck])
    assert len(several[luck].unique()) == 8
    assert (one.exclude(luck) == several.exclude(luck)).all()
    assert several["next", "info", "cost"][1].tolist() == pytest.approx([0, 0.99, 1.99, 2.99])
    assert several["next", "reward"][0].flatten().tolist() == [0.5, 1, 0.5, 1]


def test_an_info_entry_that_starts_as_an_integer_keeps_its_later_fractions():
    collector = GymCollector(odd_envs.Handle, frames_per_batch=1, info_keys=["cost"])
    replay = ReplayBuffer(9)
    for _ in range(3):
        replay.extend(collector.collect())
    assert replay[:]["next", "info", "cost"].tolist() == pytest.approx([0, 0.99, 1.99])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": lambda t: np.array([0, 2**24 + 1])}, "float32 loses"),
        (
            {"space": spaces.Box(0, 2e9, (), np.float64), "observe": lambda t: 1.7e9 * (t == 5)},
            "float32 loses",
        ),
        (
            {"space": spaces.Dict(action_mask=spaces.MultiBinary([2, 2])), "actions": FOUR},
            r"shape \(2, 2\), does not mask actions.*the 4 actions",
        ),
        (
            {
                "space": spaces.Dict(a=spaces.Dict(action_mask=spaces.MultiBinary(4))),
                "actions": FOUR,
            },
            "'a.action_mask'.*does not mask actions",
        ),
    ],
)
def test_what_is_stored_with_a_loss_or_not_used_gets_a_warning(options, message):
    with pytest.warns(match=message):
        GymCollector(Scripted(**options), frames_per_batch=5).collect()


def test_a_native_vector_environment_is_read_row_by_row():
    collector = GymCollector(odd_envs.Counters(3), frames_per_batch=12, info_keys=["wind"])
    steps, following = collector.collect(), [[1, 2, 1, 2], [1, 2, 3, 1], [1, 2, 3, 4]]
    assert steps["next", "1"].tolist() == (steps["1"] + 1).tolist() == following
    assert steps["next", "0"][..., 0].tolist() == steps["next", "reward"][..., 0].tolist()
    assert (steps["next", "info", "wind"] == 0.5).all()
    assert [x.success for x in collector.pop_episodes()] == [True] * 4
    renamed = GymCollector(odd_envs.Counters(3, "final_observation"), frames_per_batch=12)
    assert renamed.collect()["next", "1"].tolist() == following


def test_a_last_observation_in_info_settles_a_mode_that_is_not_declared():
    env = make_native_vector("tests.odd_envs:counters", 2)
    steps = GymCollector(env, frames_per_batch=8).collect()
    assert steps["next", "1"].tolist() == (steps["1"] + 1).tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    env.final = "last"
    with pytest.raises(InputError, match="Set the environment's metadata.'autoreset_mode'"):
        GymCollector(env, frames_per_batch=8).collect()


def test_a_class_of_the_other_kind_names_the_setting():
    with pytest.raises(InputError, match="is a VectorEnv, so set env.native_vector=true"):
        make_env("tests.odd_envs:Counters")
    with pytest.raises(InputError, match="not a VectorEnv, so set env.native_vector=false"):
        make_native_vector("tests.odd_envs:Scripted", 2)


def test_the_last_observation_outlives_a_reset_in_the_same_step_in_any_kind_of_dict():
    def make():
        env = Reusing(spaces.Dict(a=spaces.Box(0, 1, (2,))))
        env.held = collections.OrderedDict(env.held)
        return gym.wrappers.TransformReward(env, np.sum)

    plain, same_step = (
        GymCollector(source, frames_per_batch=3).collect()["next", "a"]
        for source in (make, gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep"))
    )
    assert torch.equal(plain, same_step)


def test_an_entry_named_is_init_is_the_environments_own(tmp_path):
    space = spaces.Dict(is_init=spaces.Box(2, 3, (1,)))
    check_round_trip(space, Reusing(space), tmp_path)


DTYPES = [np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64, bool]
NAMES = [
    "reward",
    "action",
    "next",
    "done",
    "info",
    "is_init",
    "previous_action",
    (0, "a"),
    np.int64(2),
    enum.Enum("Side", "LEFT").LEFT,
    "observed_reward",
    "a.b",
    "keys",
    "",
    0,
    "0",
    1,
]
LEAVES = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype is bool else 100, tuple(shape), dtype),
        st.lists(st.integers(1, 5), max_size=3),
        st.sampled_from(DTYPES),
    ),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from(NAMES), inner, min_size=1, max_size=3).map(
            lambda named: spaces.Dict(list(named.items()))
        ),
    ),
    max_leaves=6,
)


def check_round_trip(space, source, folder, **options):
    actor = modules.DeterministicActor(space, Reusing.action_space, hidden=[8])
    collector = GymCollector(source, actor, frames_per_batch=6, **options)
    replay = ReplayBuffer(ReplayStorage(6))
    replay.extend(collector.collect())
    collector.shutdown()
    save_policy(folder / "policy.safetensors", actor, None, collector, None)
    policy = load_policy(folder)
    for row, step in zip(replay[:], [0, 1, 2] * 2, strict=True):
        for entry in collector.entries:
            for side, time in ((row, step), (row["next"], step + 1)):
                given_then = functools.reduce(operator.getitem, entry.path, sample_at(space, time))
                np.testing.assert_allclose(side[entry.key], np.asarray(given_then, float), 1e-7)
        assert row["next", "reward"] == step + 1 and row["next", "terminated"] == (step == 2)
        torch.testing.assert_close(torch.tensor(policy.act(sample_at(space, step))), row["action"])


@given(NESTED, st.integers(0, len(MODES)))
def test_replay_and_the_saved_policy_agree_with_any_nested_space(tmp_path_factory, space, path):
    def make():  # Gymnasium's vector environments take no array for a reward.
        return gym.wrappers.TransformReward(Reusing(space), np.sum) if path else Reusing(space)

    source = sources(make)[path]
    check_round_trip(space, source, tmp_path_factory.mktemp("policy"))


@settings(max_examples=2)
@given(st.lists(NESTED, min_size=8, max_size=8).map(spaces.Tuple))
def test_so_do_they_with_subprocesses(tmp_path_factory, space):
    make = functools.partial(Reusing, space)
    check_round_trip(space, make, tmp_path_factory.mktemp("policy"), subprocesses=True)


def test_a_count_of_successes_is_a_success():
    assert evaluate(Scripted(tell=lambda t: {"success": 2}), None, episodes=1).success_rate == 1


@pytest.mark.parametrize(
    ("offset", "spread", "warns"),
    [(5.4e6, 0.2, True), (5.4e6, 1e4, False), (5.4e6, 0, False), (1, 1e-9, False)],
)
def test_a_large_number_that_varies_little_gets_a_warning(offset, spread, warns, recwarn):
    edge = Edge(spaces.Box(-np.inf, np.inf, (1,), np.float64), None, Wanted())
    for share in np.linspace(-1, 1, 8):
        edge.start((np.array([offset + spread * share]), {}))
    assert any("subtract an offset" in str(x.message) for x in recwarn) == warns
