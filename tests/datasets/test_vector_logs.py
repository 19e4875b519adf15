"""What the usual loop over a vector environment logs."""

import gymnasium as gym
import numpy as np
import pytest

from trl_components.datasets import load_dataset
from trl_components.errors import InputError

NAMES = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("take_turns", [True, False])
def test_no_step_across_a_reset_is_kept(mode, take_turns, tmp_path):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 50}
    envs, rows = gym.make_vec("Pendulum-v1", 3, "sync", **options), []
    envs.action_space.seed(0)
    now, _ = envs.reset(seed=0)
    for _ in range(250):
        after, reward, *ends, _ = envs.step(action := envs.action_space.sample())
        rows.append((now, action, reward, after, *ends))
        now = after
    arrays = dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))
    arrays["truncated"][-1] = True
    joined = {k: np.concatenate(x if take_turns else x.swapaxes(0, 1)) for k, x in arrays.items()}
    np.savez(tmp_path / "log.npz", **joined)
    logged = load_dataset(
        tmp_path / "log.npz", envs.single_observation_space, envs.single_action_space
    )
    speed, next_speed = (x["observation"][:, 2] for x in (logged, logged["next"]))
    # Gravity and the largest torque change the speed by 1.05 at most.
    assert (next_speed - speed).abs().max() <= 1.05 and logged["next", "reward"].all()
    assert len(logged) == 3 * (250 - (4 if mode == "NextStep" else 5))


@pytest.mark.parametrize("seed", range(4))
def test_first_steps_that_jump_from_a_blank_observation_are_real(seed, tmp_path):
    """They pay nothing, as a row that a vector environment spends on a reset does."""
    places = np.random.default_rng(seed).uniform(0.5, 1, (20, 1, 1)) + np.arange(30)[:, None] / 100
    places[:, 0] = 0
    ends, zeros = np.arange(600) % 30 == 29, np.zeros((600, 1))
    arrays = {"observations": places.reshape(600, 1), "actions": zeros, "rewards": zeros[:, 0]}
    np.savez(tmp_path / "log.npz", **arrays, terminals=ends & False, timeouts=ends)
    logged = load_dataset(tmp_path / "log.npz", *[gym.spaces.Box(-2, 2, (1,))] * 2)
    assert (logged["observation"] == 0).sum() == 20 and logged["next", "observation"].all()


def test_rows_that_hold_the_step_before_are_refused(tmp_path):
    env, rows = gym.make("Pendulum-v1", max_episode_steps=20), []
    env.action_space.seed(0)
    for seed in range(3):
        rows.append((env.reset(seed=seed)[0], np.zeros(1), 0.0, False, False))
        for _ in range(20):
            observation, *outcome, _ = env.step(action := env.action_space.sample())
            rows.append((observation, action, *outcome))
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    np.savez(tmp_path / "log.npz", **dict(zip(names, zip(*rows, strict=True), strict=True)))
    with pytest.raises(InputError, match="led to its observation"):
        load_dataset(tmp_path / "log.npz", env.observation_space, env.action_space)


def test_timeouts_that_are_never_set_do_not_vouch_for_a_round_length(tmp_path):
    places, ends = np.arange(150.0)[:, None] % 50, np.arange(150) % 50 == 49
    arrays = {"observations": places, "next_observations": places + 1, "rewards": np.ones(150)}
    np.savez(tmp_path / "log.npz", **arrays, actions=0 * places, dones=ends, timeouts=0 * ends)
    with pytest.raises(InputError, match="looks like a time limit"):
        load_dataset(tmp_path / "log.npz", *[gym.spaces.Box(-99, 99, (1,))] * 2)


@pytest.mark.parametrize("copies", [2, 8])
def test_uneven_turns_give_the_same_episodes_as_sorted_rows(copies, tmp_path):
    """Each copy's reset rows are left out, at its own times."""
    envs, rows = gym.make_vec("CartPole-v1", copies, "sync"), []
    envs.action_space.seed(0)
    now, is_idle = envs.reset(seed=0)[0], np.zeros(copies, bool)
    for _ in range(300):
        after, reward, *ends, _ = envs.step(action := envs.action_space.sample())
        step = (now, action, reward, after, *ends)
        rows += [(*(x[copy] for x in step), copy) for copy in np.flatnonzero(~is_idle)]
        now, is_idle = after, np.any(ends, 0)

    def episodes(rows):
        np.savez(tmp_path / "log.npz", **dict(zip(NAMES, zip(*rows, strict=True), strict=False)))
        spaces = envs.single_observation_space, envs.single_action_space
        logged = load_dataset(tmp_path / "log.npz", *spaces)
        starts = np.flatnonzero(logged["next", "done"])[:-1] + 1
        return sorted(x.tolist() for x in np.split(logged["observation"].numpy(), starts))

    expected = episodes(sorted(rows, key=lambda row: row[-1]))
    assert 10 < len(expected) / copies < 20 and episodes(rows) == expected


def test_numbers_that_float32_blurs_get_a_warning(tmp_path):
    places, zeros = 5.4e6 + np.linspace(0, 1, 20)[:, None], np.zeros((20, 1))
    arrays = {"observations": places, "actions": zeros, "rewards": zeros[:, 0]}
    np.savez(tmp_path / "log.npz", **arrays, terminals=np.arange(20) == 19, timeouts=zeros)
    with pytest.warns(UserWarning, match="observations has numbers so large"):
        load_dataset(tmp_path / "log.npz", *[gym.spaces.Box(-np.inf, np.inf, (1,))] * 2)


def test_joined_logs_with_two_time_limits_have_no_terminal_step(tmp_path):
    times = np.concatenate([np.arange(x) for x in [50] * 8 + [100] * 3])[:, None] / 100
    dones = np.append(times[1:, 0] == 0, True)
    arrays = {"observations": times, "next_observations": times + 0.01, "dones": dones}
    arrays["next_observations"][:-1][~dones[:-1]] = times[1:][~dones[:-1]]
    arrays |= {"actions": np.sin(times), "rewards": 1 + times}
    np.savez(tmp_path / "bare.npz", **arrays)
    np.savez(tmp_path / "told.npz", **arrays, **{"infos/TimeLimit.truncated": dones})
    spaces = [gym.spaces.Box(-2, 2, (1,))] * 2
    with pytest.raises(InputError, match="limit_is_terminal"):
        load_dataset(tmp_path / "bare.npz", *spaces)
    for name, answer in (("bare", False), ("told", "auto")):
        after = load_dataset(tmp_path / f"{name}.npz", *spaces, limit_is_terminal=answer)["next"]
        assert (after["terminated"].sum(), after["truncated"].sum()) == (0, 11)


@pytest.mark.parametrize("has_next", [True, False])
def test_flags_on_the_next_episodes_first_row_are_refused(has_next, tmp_path):
    env, rows, was_done = gym.make("CartPole-v1"), [], False
    env.action_space.seed(0)
    now, _ = env.reset(seed=0)
    for _ in range(500):
        after, reward, done, *_ = env.step(action := env.action_space.sample())
        rows.append((now, action, reward, after, was_done, False))
        now, was_done = env.reset()[0] if done else after, done
    arrays = dict(zip(NAMES, zip(*rows, strict=True), strict=True))
    if not has_next:
        del arrays["next_observations"]
    np.savez(tmp_path / "log.npz", **arrays)
    with pytest.raises(InputError, match="move them one row earlier"):
        load_dataset(tmp_path / "log.npz", env.observation_space, env.action_space)


def test_rows_that_are_marked_invalid_are_not_trained_on(tmp_path):
    times = np.arange(6.0)[:, None]
    arrays = dict(zip(NAMES, (times, 0 * times, times, times + 1, times == 3), strict=False))
    np.savez(tmp_path / "log.npz", **arrays, valids=times <= 3)
    with pytest.raises(InputError, match="Leave those rows out"):
        load_dataset(tmp_path / "log.npz", *[gym.spaces.Box(-9, 9, (1,))] * 2)
