from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.data import TensorDictReplayBuffer

from tests.helpers import box, episode
from tests.toys import PointGoal
from trl_components.collectors import GymCollector
from trl_components.data import (
    GoalHindsight,
    InstructionHindsight,
    PrioritySampler,
    ReplayBuffer,
    ReplayStorage,
)
from trl_components.data.hindsight.goal_rules import RowFunction, info_keys_read
from trl_components.envs import make_env
from trl_components.errors import InputError
from trl_components.training import InstructionLearner


def sparse(achieved, desired, info):
    return -(achieved != desired).any(-1).astype(np.float32)


SPARSE = SimpleNamespace(compute_reward=sparse)


def walk(length, goal=99.0, **options):
    """An episode that achieves the goals 1, 2, and so on."""
    data = episode([-1] * length, **options)
    for side in (data, data["next"]):
        side["achieved_goal"], side["desired_goal"] = (
            side["observation"],
            torch.full((length, 1), goal),
        )
    return data


def priced(data, env=SPARSE):
    """The steps pay what the environment's function gives."""
    goals = data["next", "achieved_goal"].numpy(), data["desired_goal"].numpy()
    return data.set(
        ("next", "reward"), torch.tensor(env.compute_reward(*goals, {})).float()[:, None]
    )


def relabelled(data, index, env=SPARSE, n_step=1, **options):
    hindsight = GoalHindsight(env, **{"probability": 1.0, **options})
    buffer = ReplayBuffer(ReplayStorage(99, hindsight=hindsight, n_step=n_step, gamma=0.5))
    buffer.extend(data)
    return buffer.storage[[index] * 400]


def outcomes(batch):
    keys = ["desired_goal", ("next", "reward"), ("next", "terminated")]
    return set(map(tuple, torch.cat([batch[key] for key in keys], -1).tolist()))


@pytest.mark.parametrize(
    ("strategy", "goals"), [("final", {3}), ("future", {2, 3}), ("episode", {1, 2, 3})]
)
def test_strategies(strategy, goals):
    batch = relabelled(torch.cat([walk(3), walk(2, traj=1, start=50)]), 1, strategy=strategy)
    assert outcomes(batch) == {(goal, -(goal != 2), 0) for goal in goals}
    assert torch.equal(batch["desired_goal"], batch["next", "desired_goal"])


def test_a_one_step_episode_relabels_at_the_given_rate_and_on_a_copy():
    batch = relabelled(walk(1), 0, probability=0.8)
    assert outcomes(batch) == {(1, 0, 0), (99, -1, 0)}
    assert (batch["desired_goal"] == 1).float().mean() == pytest.approx(0.8, abs=0.06)


def test_the_reward_is_of_the_next_achieved_goal():
    env = SimpleNamespace(compute_reward=lambda achieved, desired, _: (achieved - desired)[..., 0])
    assert outcomes(relabelled(priced(walk(5), env), 1, env, strategy="final")) == {(5, -3, 0)}


@pytest.mark.parametrize("declared", [False, True])
def test_termination_follows_the_new_goal(declared):
    env = SimpleNamespace(compute_reward=sparse)
    if declared:  # For one goal at a time, as PointMaze writes it.
        env.compute_terminated = lambda achieved, desired, _: bool(
            np.linalg.norm(achieved - desired) < 0.1
        )
    success = priced(walk(3, goal=3.0, end="terminated"))
    assert outcomes(relabelled(success, 1, env)) == {(2, 0, 1), (3, -1, 0)}
    last = relabelled(success, 2, env, strategy="episode")
    assert outcomes(last) == {(1, -1, 0), (2, -1, 0), (3, 0, 1)}
    assert torch.equal(last["next", "done"], last["next", "terminated"])
    fall = walk(2, end="terminated")
    assert outcomes(relabelled(fall, 1, env, strategy="episode")) == {(1, -1, 1), (2, 0, 1)}


def test_n_step_returns_are_relabelled_and_end_at_the_new_goal():
    batch = relabelled(walk(4), 0, n_step=3, ends_on_success=True)
    assert outcomes(batch) == {(1, 0, 1), (2, -1, 1), (3, -1.5, 1), (4, -1.75, 0)}
    assert torch.equal(batch["next", "observation"], batch["desired_goal"].clamp(max=3))


def pushed(length, at, **options):
    """An episode whose achieved goal stays at 0 until step `at` moves it to 1."""
    data = walk(length, **options)
    data["achieved_goal"] = (torch.arange(length) > at).float()[:, None]
    data["next", "achieved_goal"] = (torch.arange(length) >= at).float()[:, None]
    return data


def drawn_by_motion(data, share, env=SPARSE):
    hindsight = GoalHindsight(env, moving_share=share, ends_on_success=False)
    buffer = ReplayBuffer(ReplayStorage(len(data), hindsight=hindsight), batch_size=500)
    buffer.extend(priced(data, env))
    return torch.stack([batch["index"] for batch in buffer.batches(20)])


@pytest.mark.parametrize(("share", "expected"), [(0, 0.2), (0.5, 0.6), (1, 1)])
def test_a_share_is_drawn_from_the_steps_up_to_a_move(share, expected):
    data = torch.cat([pushed(10, at=99), pushed(10, at=3, traj=1)])
    shares = drawn_by_motion(data, share).flatten().bincount(minlength=20) / 10_000
    wanted = torch.full((20,), (1 - expected) / 16)
    wanted[10:14] = expected / 4
    torch.testing.assert_close(shares, wanted, atol=0.015, rtol=0.05)


def distance(achieved, desired):
    return abs(achieved - desired)[..., 0]


def dense(achieved, desired, info):
    return -distance(achieved, desired)


@pytest.mark.parametrize("has_test", [False, True])
@pytest.mark.parametrize(("tolerance", "steps"), [(0.5, 4), (1.5, 10)])
def test_a_move_counts_only_beyond_the_goals_tolerance(has_test, tolerance, steps):
    env = SimpleNamespace(compute_reward=lambda a, d, _: -1.0 * (distance(a, d) > tolerance))
    if has_test:
        env.compute_reward, env._is_success = dense, lambda a, d: distance(a, d) < tolerance
    assert drawn_by_motion(pushed(10, at=3), 1, env).unique().tolist() == list(range(steps))


def test_a_dense_reward_can_judge_only_the_moves_of_whole_numbered_goals():
    env = SimpleNamespace(compute_reward=dense)
    with pytest.raises(InputError, match="cannot tell from a dense reward"):
        drawn_by_motion(pushed(10, at=3), 1, env)
    env.observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 99, (1,), int))
    assert drawn_by_motion(pushed(10, at=3), 1, env).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("limit", [0.1, 0.002])
def test_a_clipped_dense_reward_is_not_taken_for_a_sparse_one(limit):
    env = SimpleNamespace(compute_reward=lambda a, d, _: -np.minimum(distance(a, d), limit))
    with pytest.raises(InputError, match="cannot tell from a dense reward"):
        drawn_by_motion(pushed(10, at=3), 1, env)


def test_a_reward_with_a_few_levels_judges_moves():
    levels = [0.05, 0.1, 0.5, 2]
    env = SimpleNamespace(compute_reward=lambda a, d, _: -np.digitize(distance(a, d), levels))
    assert drawn_by_motion(pushed(10, at=3), 1, env).unique().tolist() == [0, 1, 2, 3]


def test_a_success_method_without_a_signature_is_used():
    # `min` is compiled, and gives 1 only where both goals are at 1.
    env = SimpleNamespace(compute_reward=dense, _is_success=min)
    assert drawn_by_motion(pushed(10, at=3), 1, env).unique().tolist() == [0, 1, 2, 3]


def test_a_sampler_that_would_ignore_the_moving_share_is_refused():
    storage = ReplayStorage(10, hindsight=GoalHindsight(SPARSE, moving_share=0.5))
    with pytest.raises(InputError, match="PrioritySampler would ignore it"):
        ReplayBuffer(storage, sampler=PrioritySampler(10))


def test_a_success_method_that_takes_no_goals_is_left_out():
    env = SimpleNamespace(compute_reward=sparse, _is_success=lambda: True)
    assert drawn_by_motion(pushed(10, at=3), 1, env).unique().tolist() == [0, 1, 2, 3]


def test_moves_are_found_in_interleaved_episodes_after_the_ring_wraps():
    hindsight = GoalHindsight(SPARSE, moving_share=1, ends_on_success=False)
    buffer = ReplayBuffer(ReplayStorage(15, hindsight=hindsight))
    lanes = [pushed(10, at=99), pushed(10, at=7, traj=1, start=50)]
    for time in range(10):
        buffer.extend(torch.cat([lane[time : time + 1] for lane in lanes]))
    assert buffer.sample(500)["observation"].unique().tolist() == [52, 53, 54, 55, 56, 57]


def test_a_moving_share_of_zero_takes_no_random_numbers():
    slots = np.arange(3)
    assert GoalHindsight(SPARSE).redraw(None, slots, draw=pytest.fail) is slots


def test_rare_moves_are_spread_over_the_batches_that_are_drawn_together():
    # Each search finds 8 / 100 of the rows that are left: 1 - 0.92 ** 4, and 1% of the others.
    shares = (drawn_by_motion(pushed(100, at=0), 1) == 0).float().mean(1)
    torch.testing.assert_close(shares, torch.full((20,), 0.29), atol=0.08, rtol=0)


def test_drawing_by_motion_refuses_a_bad_share_and_data_without_the_first_goal():
    with pytest.raises(InputError, match=r"moving_share must lie in \[0, 1\], not 2"):
        GoalHindsight(SPARSE, moving_share=2)
    with pytest.raises(InputError, match=r"needs the entries \[\('achieved_goal',\)\]"):
        drawn_by_motion(walk(3).exclude("achieved_goal"), 0.5)


def test_fetch_never_terminates_and_its_rewards_are_its_own():
    env = make_env("FetchReach-v4")
    buffer = ReplayBuffer(ReplayStorage(200, hindsight=GoalHindsight(env)))
    buffer.extend(GymCollector(env, frames_per_batch=100, seed=0).collect())
    batch = buffer.sample(600)
    near = (batch["next", "achieved_goal"] - batch["desired_goal"]).norm(dim=-1) <= 0.05
    assert torch.equal(batch["next", "reward"][:, 0], near.float() - 1) and 0 < near.sum() < 600
    assert not batch["next", "terminated"].any()


def test_goals_come_from_later_in_the_episode_while_a_plain_torchrl_ring_wraps():
    buffer = TensorDictReplayBuffer(
        storage=ReplayStorage(15, hindsight=GoalHindsight(SPARSE, probability=1))
    )
    lanes = [
        torch.cat([walk(10, traj=k, start=100 * k) for k in range(env, 8, 2)]) for env in (0, 1)
    ]
    for time in range(40):
        buffer.extend(torch.cat([lane[time : time + 1] for lane in lanes]))
        batch = buffer.sample(64)
        goal, achieved = batch["desired_goal"], batch["next", "achieved_goal"]
        assert (goal >= achieved).all() and (goal // 100 == achieved // 100).all()
        assert (goal <= lanes[1]["next", "achieved_goal"][time]).all()


def test_rewards_that_need_info_get_the_stored_info():
    env = SimpleNamespace(compute_reward=lambda a, d, info: sparse(a, d, None) - info["cost"])
    with pytest.raises(InputError, match="info_keys"):
        relabelled(walk(2), 1, env)
    data = walk(2).set(("next", "info", "cost"), torch.tensor([0.25, 0.5]))
    data["next", "reward"] = torch.tensor([[-1.25], [-1.5]])
    assert outcomes(relabelled(data, 1, env)) == {(2, -0.5, 0)}

    class Costly(PointGoal):
        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) + info.get("is_success", 0)

    step = Costly().reset(seed=0)
    assert info_keys_read(Costly(), *step) == ["is_success"]
    assert info_keys_read(PointGoal(), *step) == []


def test_a_function_that_misses_a_rare_cost_in_batches_is_then_called_row_by_row():
    def reward(achieved, desired, info):
        return sparse(achieved, desired, None) - (info["cost"] if isinstance(info, dict) else 0)

    def storage():
        env = SimpleNamespace(compute_reward=reward)
        return ReplayStorage(
            700, hindsight=GoalHindsight(env, probability=1, ends_on_success=False)
        )

    buffer, crash = ReplayBuffer(storage()), walk(1, traj=1)
    crash["next", "reward"] -= 10
    buffer.extend(walk(600, goal=-1.0).set(("next", "info", "cost"), torch.zeros(600)))
    buffer.extend(crash.set(("next", "info", "cost"), torch.tensor([10.0])))
    resumed = storage()
    resumed.load_state_dict(buffer.storage.state_dict())
    for each in (buffer.storage, resumed):
        each[list(range(600))]
        assert outcomes(each[[600] * 4]) == {(1, -10, 0)}


def test_a_function_that_is_wrong_on_batches_is_called_row_by_row():
    function = RowFunction(lambda a, d, _: a[..., 0] * 0 + np.linalg.norm(a - d))
    for _ in range(600):
        function(np.ones((1, 1)), np.ones((1, 1)), np.array([{}]))
    assert function(np.array([[3.0], [4.0]]), np.zeros((2, 1)), np.array([{}, {}])).tolist() == [
        3,
        4,
    ]


def test_an_end_that_a_dense_reward_cannot_explain_is_refused():
    env = SimpleNamespace(compute_reward=lambda a, d, _: -np.abs(a - d).sum(-1))
    with pytest.raises(InputError, match="compute_terminated"):
        relabelled(priced(walk(3, goal=3.01, end="terminated"), env), 0, env)


def spoken(rewards, *, success=False, hindsight=(0, 0, 0), **options):
    data = episode(rewards, end="terminated", **options)
    data["instruction"] = data["next", "instruction"] = torch.tensor([[2, 3, 0]]).repeat(
        len(data), 1
    )
    data["next", "info", "is_success"] = data["next", "done"][:, 0] & success
    data["next", "info", "hindsight_instruction"] = data["next", "done"] * torch.tensor(hindsight)
    return data


def test_the_steps_before_a_wrong_object_are_replayed_as_a_success_within_the_cap():
    buffer = ReplayBuffer(
        ReplayStorage(99, hindsight=InstructionHindsight(horizon=2)), batch_size=8
    )
    buffer.extend(spoken([-1, -1, -9], hindsight=(2, 4, 5)))
    assert (buffer.sample()["instruction"][:, 1] == 3).all()  # What success pays is not known yet.
    buffer.extend(spoken([7], success=True, traj=1, start=50))
    batches = list(buffer.batches(99))
    assert max((batch["instruction"][:, 1] == 4).sum() for batch in batches) == 2
    drawn = torch.cat(batches)
    columns = [drawn["observation"], drawn["next", "instruction"], drawn["next", "reward"]]
    assert set(map(tuple, torch.cat(columns, 1).tolist())) == {
        (0, 2, 3, 0, -1),
        (1, 2, 3, 0, -1),
        (1, 2, 4, 5, -1),
        (2, 2, 3, 0, -9),
        (2, 2, 4, 5, 7),
        (50, 2, 3, 0, 7),
    }


def test_hindsight_that_has_nothing_to_go_on_says_so():
    with pytest.warns(match="not known whether success ends"):
        relabelled(walk(2), 0)
    buffer = ReplayBuffer(ReplayStorage(9, hindsight=InstructionHindsight()))
    with pytest.warns(match="idle after 200 episodes: none has had is_success"):
        for traj in range(200):
            buffer.extend(spoken([0], traj=traj, hindsight=(4, 0, 0)))


def test_overwritten_steps_lose_their_hindsight():
    hindsight = InstructionHindsight(share=1, success_reward=1.0)
    buffer = ReplayBuffer(ReplayStorage(3, hindsight=hindsight))
    buffer.extend(spoken([0, 0, 0], hindsight=(4, 4, 0)))
    assert (buffer.sample(99)["instruction"] == 4).any()
    buffer.extend(spoken([0, 0, 0], traj=1))
    assert hindsight.events == 0 and not (buffer.sample(99)["instruction"] == 4).any()


@pytest.mark.parametrize("visible", [True, False])
def test_the_writer_is_trusted_only_if_it_gets_whole_sentences_right(visible):
    writer = InstructionLearner(spaces.Dict(observation=box(3)), tokens=12, steps=2)
    colours = torch.randint(3, (300,))
    states = torch.eye(3)[colours][:, None].repeat(1, 2, 1) * visible
    sentences = torch.tensor([[2, 3, 4, 0, 5, 0]]).repeat(300, 1)  # Five of six words never vary.
    sentences[:, 3] = 6 + colours
    writer.add({"observation": states}, sentences)
    writer.fit(50)
    assert writer.is_trusted == visible
    hindsight = InstructionHindsight(writer, share=1, success_reward=1.0)
    buffer, failure = ReplayBuffer(ReplayStorage(9, hindsight=hindsight)), spoken([0])
    failure["next", "observation"] = torch.eye(3)[1:2]
    failure["instruction"] = failure["next", "instruction"] = sentences[:1] * 0 + 9
    buffer.extend(failure)
    assert ([2, 3, 4, 7, 5, 0] in buffer.sample(50)["instruction"].tolist()) == visible
