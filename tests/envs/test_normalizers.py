"""Running statistics in unusual arrangements: right, or refused."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.envs import Compose, GymWrapper, TransformedEnv
from torchrl.envs.transforms import RNDTransform

from tests import scaled_envs
from tests.scaled_envs import PLAYED, Gauge, clipped
from trl_components import load_policy, modules
from trl_components.collectors import GymCollector, evaluate
from trl_components.datasets.arrays import from_transitions
from trl_components.datasets.runs import Replay, unscaled
from trl_components.envs.statistics.records import scalings_of
from trl_components.errors import InputError
from trl_components.graphs.python_values import PythonValues
from trl_components.runs import export_policy
from trl_components.runs.policies.saving import save_policy

pytestmark = pytest.mark.filterwarnings("ignore:.*does its own resetting")


def normalized(env=None):
    return wrappers.NormalizeObservation(env or Gauge())


def transformed(*transforms, env=None):
    return TransformedEnv(GymWrapper(env or Gauge()), Compose(*transforms))


def trained(make, **options):
    """An actor, and the collector that has played it for 20 steps."""
    probe = GymCollector(make, frames_per_batch=20)
    actor = modules.DeterministicActor(probe.observation_space, probe.action_space, hidden=[8])
    collector = GymCollector(make, actor, frames_per_batch=20, seed=0, **options)
    collector.collect()
    return actor, collector


def stored(make, folder):
    actor, collector = trained(make)
    save_policy(folder / "policy.safetensors", actor, None, collector, None, collector.carried.now)
    return load_policy(folder)


class Clipping(gym.ObservationWrapper):
    def observation(self, observation):
        return np.clip(observation, [-1, -np.inf], [0.5, 3]).astype(np.float32)


class Squashing(gym.ObservationWrapper):
    def observation(self, observation):
        return 1000 * np.tanh(observation / 1000)


class ClippingInStep(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation.clip(-10, 10), *rest


class ClippingNormalizer(wrappers.NormalizeObservation):
    def observation(self, observation):
        return super().observation(observation).clip(-10, 10)


def two_entries():
    space = spaces.Dict(far=Gauge.observation_space, near=Gauge.observation_space)
    return wrappers.TransformObservation(Gauge(), lambda x: {"far": x, "near": x - 30}, space)


def measured():
    env = transformed(envs.ObservationNorm(in_keys=["observation"]))
    env.transform[0].init_stats(10)
    return env


EXPORTED = {
    "clipped by entry": lambda: Clipping(normalized()),
    "twice, with a clip between": lambda: normalized(clipped(normalized(), 0.5)),
    "under wrappers of other things": lambda: wrappers.RecordEpisodeStatistics(
        wrappers.ClipReward(wrappers.TimeLimit(normalized(), 10), -1, 1)
    ),
    "a wide epsilon": lambda: wrappers.NormalizeObservation(Gauge(), epsilon=9.0),
    "a wrapper and a transform": lambda: transformed(
        envs.VecNormV2(["observation"]), envs.DoubleToFloat(), env=normalized()
    ),
    "measured at the start": measured,
}


@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_file_acts_as_the_policy_does_in_its_environment(name, tmp_path, monkeypatch):
    policy = stored(EXPORTED[name], tmp_path)
    export_policy(policy, tmp_path / "policy.pt2")
    draw = Gauge._draw

    def far_out(self):  # So that any clip bites.
        self.shown = 30 + 5 * (draw(self) - 30)
        return self.shown

    monkeypatch.setattr(Gauge, "_draw", far_out)
    evaluate(EXPORTED[name], policy, episodes=1)
    raw, actions, _ = map(np.array, zip(*PLAYED[-10:], strict=True))
    found = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(raw))
    assert np.ptp(actions) > 0.01 and found[:, 0].numpy() == pytest.approx(actions, abs=1e-4)


def test_onnx_normalises_only_the_entry_that_was(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    policy = stored(
        lambda: transformed(envs.VecNormV2(["far"], decay=1), env=two_entries()), tmp_path
    )
    lines = export_policy(policy, tmp_path / "policy.onnx")
    assert ["raw" in line for line in lines] == [True, False]
    (values,) = policy.observation_statistics
    mean, squares = values["loc/far"], values["var/far"]
    raw = {"far": np.float32([[33, 25]]), "near": np.float32([[3, -5]])}
    expected = policy.act({**raw, "far": (raw["far"] - mean) / np.sqrt(squares - mean**2)})
    (found,) = runtime.InferenceSession(tmp_path / "policy.onnx").run(None, raw)
    assert found == pytest.approx(expected, abs=1e-4)


UNKNOWN = {
    "Squashing": lambda: Squashing(normalized()),
    "ClippingInStep": lambda: ClippingInStep(normalized()),
    "NormalizeObservation makes": lambda: ClippingNormalizer(Gauge()),
    "FrameStackObservation": lambda: wrappers.FrameStackObservation(normalized(), 2),
    "DelayObservation": lambda: wrappers.DelayObservation(normalized(), 1),
    "CatFrames": lambda: transformed(
        envs.VecNormV2(["observation"]), envs.CatFrames(2, -1, ["observation"])
    ),
    "VecNormV2 makes": lambda: transformed(envs.VecNormV2(["observation"], ["scaled"])),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_a_file_could_not_repeat_is_refused_by_name(name, tmp_path):
    policy, path = stored(UNKNOWN[name], tmp_path), tmp_path / "policy.pt2"
    with pytest.raises(InputError, match=name):
        export_policy(policy, path)
    with pytest.raises(InputError, match=name):
        policy.act(policy.observation_space.sample(), raw=True)
    assert not path.exists()


def test_a_file_can_take_what_the_outermost_wrapper_gives(tmp_path):
    policy, shown = stored(UNKNOWN["Squashing"], tmp_path), torch.randn(3, 2)
    export_policy(policy, tmp_path / "policy.pt2", raw=False)
    found = torch.export.load(tmp_path / "policy.pt2").module()(shown)
    assert found.numpy() == pytest.approx(policy.act(shown.numpy()), abs=1e-6)


def test_evaluation_leaves_an_environment_that_it_was_given_as_it_was():
    actor, env = trained(normalized)[0], normalized()
    env.reset(seed=0)
    before = copy.deepcopy(vars(env.obs_rms))
    assert evaluate(env, actor, episodes=1) == evaluate(normalized, actor, episodes=1)
    assert env.update_running_mean
    np.testing.assert_equal(vars(env.obs_rms), before)


def test_another_normaliser_than_that_of_training_is_refused(tmp_path):
    with pytest.raises(InputError, match="of NormalizeObservation, and this .* has no normaliser"):
        evaluate(Gauge, trained(normalized)[0])
    with pytest.raises(InputError, match="of no normaliser, and this .* has NormalizeObservation"):
        evaluate(normalized, stored(Gauge, tmp_path))


def test_an_actor_keeps_its_statistics_inside_another_module_and_in_a_copy():
    actor = modules.DeterministicActor(Gauge.observation_space, Gauge.action_space, hidden=[8])
    outer = TensorDictSequential(actor, TensorDictModule(lambda x: x, ["action"], ["action"]))
    collector = GymCollector(normalized, outer, frames_per_batch=20, seed=0)
    collector.collect()
    twin, expected = copy.deepcopy(actor), evaluate(normalized, outer, episodes=1)
    assert evaluate(normalized, actor, episodes=1) == expected
    collector.collect()
    assert (
        evaluate(normalized, twin, episodes=1)
        == expected
        != evaluate(normalized, actor, episodes=1)
    )


def test_new_statistics_are_no_reason_to_compile_an_update_again():
    actor, collector = trained(normalized)
    watched, before = PythonValues(actor), evaluate(normalized, actor, episodes=1)
    collector.collect()
    assert watched.changed() is None and evaluate(normalized, actor, episodes=1) != before


def test_subprocesses_take_statistics_and_give_them_as_local_environments_do():
    actor, _ = trained(lambda: scaled_envs.single(Gauge()))
    make, results = (lambda: scaled_envs.single(Gauge())), []
    for subprocesses in (False, True):
        own = copy.deepcopy(actor)
        collector = GymCollector(make, own, frames_per_batch=10, seed=1, subprocesses=subprocesses)
        state = copy.deepcopy(collector.state_dict())
        collector.collect()
        collector.load_state_dict(state)
        steps = collector.collect()
        results.append((steps, collector.pop_episodes(), collector.carried.now[-1]["values"]))
        collector.shutdown()
    (steps, episodes, values), (other_steps, *others) = results
    assert (steps == other_steps).all() and values["count"] == pytest.approx(23 + 12, abs=0.01)
    np.testing.assert_equal([episodes, values], others)


def test_rewards_of_repeated_steps_add_up_raw():
    def make():
        return wrappers.MaxAndSkipObservation(wrappers.NormalizeReward(Gauge()), 2)

    score = evaluate(make, None, episodes=1).mean_return
    assert score == pytest.approx(sum(reward for *_, reward in PLAYED[-10:]))


def test_a_transform_that_the_user_holds_is_the_one_that_learns():
    norm = envs.VecNormV2(["observation", "reward"])
    GymCollector(TransformedEnv(GymWrapper(Gauge()), norm), frames_per_batch=5).collect()
    assert norm.loc["observation"] == pytest.approx([30, 30], abs=6)


def test_the_bonus_of_a_resumed_collector_comes_from_the_same_networks_and_statistics():
    def make():
        bonus = RNDTransform(torch.nn.Linear(2, 4), torch.nn.Linear(2, 4), out_keys=["reward"])
        return transformed(bonus).train()

    first, second = make(), make()
    collector = GymCollector(first, frames_per_batch=5)
    collector.collect()
    GymCollector(second, frames_per_batch=5).load_state_dict(collector.state_dict())
    torch.testing.assert_close(second.transform.state_dict(), first.transform.state_dict())
    assert second.transform[0].obs_rms.count > 4


def test_statistics_in_another_library_s_workers_are_refused():
    plain, scaled = (
        GymCollector(AsyncVectorEnv([make], context="fork"), frames_per_batch=1)
        for make in (Gauge, normalized)
    )
    plain.check_statistics()
    with pytest.raises(InputError, match="workers of this AsyncVectorEnv have normalisers"):
        scaled.check_statistics()
    plain.shutdown()
    scaled.shutdown()


def test_copies_with_different_normalisers_are_refused():
    with pytest.raises(InputError, match="must have the same normalisers"):
        GymCollector(SyncVectorEnv([normalized, Gauge]), frames_per_batch=2)


def test_a_declaration_that_is_incomplete_is_refused():
    class Partial(gym.Wrapper):
        def load_statistics(self, statistics): ...

    class Misspelt(scaled_envs.OwnWrapper):
        learns_from = ("observation",)

    with pytest.raises(InputError, match="also needs statistics"):
        GymCollector(Partial(Gauge()), frames_per_batch=1)
    with pytest.raises(InputError, match="Misspelt.learns_from may name"):
        GymCollector(Misspelt(Gauge()), frames_per_batch=1)


class HomeMade(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Gauge())
        self.moments = RunningMeanStd(shape=(2,))

    def observation(self, observation):
        self.moments.update(observation[None])
        self.used = self.moments.mean
        return np.float32(observation - self.used)


def test_gymnasiums_moments_in_a_wrapper_of_ones_own_are_saved_and_frozen(tmp_path):
    training, fresh = HomeMade(), HomeMade()
    evaluate(fresh, stored(training, tmp_path), episodes=2)
    assert (fresh.used == training.used).all() and abs(training.used[0]) > 1
    fresh.reset(seed=0)
    assert fresh.moments.count == pytest.approx(1, abs=0.01)


def test_no_fixed_scaling_stands_for_a_normaliser_that_starts_anew_in_each_episode():
    env = transformed(envs.VecNormV2(["observation"], stateful=False))
    collector = GymCollector(env, frames_per_batch=5)
    with pytest.raises(InputError, match="does not say what VecNormV2 makes"):
        scalings_of(collector.carried.now, collector.entries)


def test_a_dataset_refuses_an_entry_that_exists_only_as_a_normaliser_scaled_it():
    env = transformed(envs.VecNormV2(["observation"], ["scaled"]))
    collector = GymCollector(env, frames_per_batch=5)
    sides = collector.observation_space, collector.action_space
    arrays = from_transitions(collector.collect(), sides[0], None, None)
    with pytest.raises(InputError, match="only as VecNormV2 scaled them"):
        unscaled(Replay(arrays, *sides), collector.carried.now, None)


def test_a_policy_without_statistics_is_not_scored_under_a_new_normaliser():
    def make():
        return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))

    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    with pytest.raises(InputError, match="carries no statistics"):
        evaluate(make, policy)
    with pytest.raises(InputError, match="carries no statistics"):
        evaluate(make(), policy)
    learning, frozen = make(), make()
    for env in (learning, frozen):
        env.obs_rms.update(np.array([[0.0, 1, 2], [1, 0, -4]]))
    frozen.update_running_mean = False
    assert evaluate(learning, policy, episodes=1) == evaluate(frozen, policy, episodes=1)
    GymCollector(make, policy, frames_per_batch=10).collect()
    assert evaluate(make, policy, episodes=1).steps == 200
