import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.helpers import box
from tests.toys import Counter
from trl_components.collectors import GymCollector, ModelCollector
from trl_components.data import ReplayBuffer, mixed_batches
from trl_components.envs import Distractors, make_env, termination_rule
from trl_components.errors import InputError
from trl_components.modules import SquashedGaussianActor

# It counts up, and fails on reaching 21.
MODEL = TensorDictModule(
    lambda x, action: (torch.where(x == 20, torch.nan, x + 1), -torch.ones_like(x)),
    ["observation", "action"],
    [("next", "observation"), ("next", "reward")],
)


def imagine(starts, **options):
    policy = SquashedGaussianActor(box(1), box(1), hidden=[])
    collector = ModelCollector(MODEL, policy, terminated=lambda x: x[:, 0] == 12, **options)
    return collector.collect(
        TensorDict(observation=torch.tensor(starts)[:, None], batch_size=[len(starts)])
    )


def test_rollouts_end_at_termination_and_before_a_non_finite_step():
    workspace, buffer = imagine([0.0, 10.0, 19.0, 20.0], length=3), ReplayBuffer(20)
    assert workspace.shape == (4, 3) and workspace["next", "observation"].isfinite().all()
    buffer.extend(workspace)
    stored = buffer.storage[:]
    assert stored["next", "observation"].flatten().tolist() == [1, 2, 3, 11, 12, 20]
    assert stored["next", "terminated"].flatten().tolist() == [0, 0, 0, 0, 1, 0]
    assert stored["next", "truncated"].flatten().tolist() == [0, 0, 1, 0, 0, 1]
    real = GymCollector(Counter, frames_per_batch=6).collect()[0]
    assert {k: (v.shape, v.dtype) for k, v in stored.items(True, True)} == {
        k: (v.shape, v.dtype) for k, v in real.items(True, True)
    }


def test_the_length_schedule_and_the_need_for_an_end():
    collector = ModelCollector(MODEL, None, terminated=torch.isnan, length=(1, 15, 20, 100))
    assert [collector.length_at(step) for step in (0, 20, 60, 100, 999)] == [1, 1, 8, 15, 15]
    with pytest.raises(InputError, match="need an end"):
        ModelCollector(MODEL, None)


def test_mixed_batches_have_their_share_and_only_fresh_imagined_rows():
    real, imagined = ReplayBuffer(9, batch_size=20), ReplayBuffer(4)
    real.extend(GymCollector(Counter, frames_per_batch=3).collect())
    assert (next(mixed_batches(real, imagined, 1, real_share=0.1))["next", "reward"] == 1).all()
    imagined.extend(imagine([30.0, 31, 32, 33, 34]))
    batches = torch.stack(list(mixed_batches(real, imagined, 25, real_share=0.1, newest=2)))
    is_real = batches["next", "reward"] == 1
    assert is_real.sum((1, 2)).tolist() == [2] * 25
    assert set(batches["observation"][~is_real].tolist()) == {33, 34}


@pytest.mark.parametrize(
    "name", ["Hopper", "Walker2d", "Ant", "Humanoid", "InvertedPendulum", "HalfCheetah"]
)
def test_termination_rules_are_the_simulators(name):
    following = GymCollector(f"{name}-v5", frames_per_batch=250, seed=0).collect()[0]["next"]
    assert torch.equal(
        termination_rule(f"{name}-v5")(following["observation"]), following["terminated"][:, 0]
    )
    assert (
        following["terminated"].any() == (name != "HalfCheetah")
        and termination_rule("Other-v0") is None
    )


def test_distractors_are_deterministic_and_leave_the_task_alone():
    plain, extended = (
        GymCollector(env, frames_per_batch=30, seed=0).collect()[0]["observation"]
        for env in (make_env("Pendulum-v1"), Distractors(make_env("Pendulum-v1"), 4))
    )
    assert torch.equal(extended[:, :3], plain) and extended[10:, 3:].std(0).min() > 0.3
    env = Distractors(make_env("Pendulum-v1"), 4)
    steps = [(env.reset(seed=1), env.step([torque])[0])[1] for torque in (-1.0, 1.0)]
    assert (steps[0][3:] == steps[1][3:]).all()
