"""Arrays in other libraries' layouts, and with the mistakes that people make in saving them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.data.test_hindsight import SPARSE
from tests.datasets.test_loading import SPACES, WHOLE, clean, ends
from tests.helpers import assert_same, box
from trl_components.data import GoalHindsight, MixedBuffer, ReplayStorage
from trl_components.datasets import load_dataset
from trl_components.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def load(tmp_path):
    def loaded(arrays, sides=SPACES, **options):
        np.savez(tmp_path / "data.npz", **{k: x for k, x in arrays.items() if x is not None})
        return load_dataset(tmp_path / "data.npz", *sides, **options)

    return loaded


def counted(*lengths):
    """Episodes without flags. Each counts up from its own thousand, and the flag of their ends."""
    now = np.concatenate([1_000 * (i + 1) + np.arange(n) for i, n in enumerate(lengths)])
    last = np.isin(np.arange(len(now)), np.cumsum(lengths) - 1)
    rest = {"actions": np.full(len(now), 0.5), "rewards": np.ones(len(now))}
    return {"observations": now, "next_observations": now + 1, **rest}, last


def rows_of(transitions, flag):
    return transitions["next", flag].flatten().nonzero().flatten().tolist()


ENDED, CUT = clean()["terminals"], clean()["timeouts"]
BARE = clean() | {"terminals": None, "timeouts": None}


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": ENDED, "truncations": CUT},
        {"terminations": ENDED, "truncations": CUT},
        {"terminated": ENDED, "truncated": CUT | ENDED, "done": CUT | ENDED},
        {"terminals": ENDED, "dones": ENDED | CUT},
        {"terminated": ENDED, "terminals": ENDED | CUT},
        {"dones": ENDED | CUT, "timeouts": CUT},
        {"masks": 1.0 - ENDED, "dones_float": 1.0 * (ENDED | CUT)},
        {"masks": 1.0 - ENDED, "terminals": ENDED | CUT},
        {"terminals": ENDED, "timeouts": CUT, "truncated": CUT},
    ],
    ids="+".join,
)
def test_the_usual_names_give_what_d4rls_do(flags, has_next, load):
    following = {} if has_next else {"next_observations": None}
    assert_same(load(BARE | flags | following).to_dict(), load(clean() | following).to_dict())


def test_flags_alone_part_episodes_whose_observations_go_on(load):
    arrays = counted(6)[0] | {"terminals": np.zeros(6), "truncations": [0, 0, 1, 0, 0, 1]}
    assert ends(load(arrays))[3:] == [[0, 0, 1, 0, 0, 1], [0, 0, 0, 1, 1, 1]]


def test_in_ogbenchs_layouts_masks_stop_values_and_terminals_end_recordings(load):
    arrays, last = counted(3, 3)
    regular = load(arrays | {"terminals": last, "masks": [1, 0, 1, 1, 1, 1]}, time_limit=3)
    assert (rows_of(regular, "terminated"), rows_of(regular, "truncated")) == ([1], [2, 5])
    compact = counted(4, 4)[0] | {"next_observations": None, "masks": [1, 0, 1, 0, 1, 1, 1, 1]}
    compact |= {"terminals": [0, 0, 1, 1] * 2, "valids": [1, 1, 1, 0] * 2}
    assert_same(load(compact, time_limit=3).to_dict(), regular.to_dict())


def test_scaled_actions_are_noticed_in_any_layout_and_a_pedal_is_not_taken_for_one(load):
    arrays = BARE | {"terminals": ENDED, "timeouts": CUT}
    with pytest.raises(InputError, match=r"fill \[-1, 1\].*data.rescale_actions"):
        load(arrays, (SPACES[0], box(1, 2)))
    car = spaces.Box(np.float32([-1, 0]), np.float32([1, 1]))
    driven = np.hstack([arrays["actions"], abs(arrays["actions"])])
    assert (
        load(arrays | {"actions": driven}, (SPACES[0], car))["action"].tolist() == driven.tolist()
    )


@pytest.mark.parametrize("is_split", [False, True])
def test_the_parts_of_a_nested_action_are_checked_and_rescaled(is_split, load):
    pedal, gear = np.float32([1, -1.0000001, 0.5, 0, 0, 0, 0]), np.array([0, 1, 2, 0, 1, 2, 0])
    split = {"actions": None, "actions/gear": gear, "actions/pedal": pedal}
    arrays = BARE | {"terminals": ENDED, "timeouts": CUT}
    arrays |= split if is_split else {"actions": np.stack([gear, pedal], 1)}
    sides = SPACES[0], spaces.Dict(gear=spaces.Discrete(3), pedal=box(1, 2))
    with pytest.raises(InputError, match=r"fill \[-1, 1\]"):
        load(arrays, sides)
    stored = load(arrays, sides, rescale_actions=True)["action"]
    assert stored.T.tolist() == [gear.tolist(), [2, -2, 1, 0, 0, 0, 0]]


def test_actions_that_fill_bounds_just_inside_one_are_not_taken_for_scaled(load):
    arrays = BARE | {"terminals": ENDED, "timeouts": CUT, "actions": 0.95 * BARE["actions"]}
    assert load(arrays, (SPACES[0], box(1, 0.95)))["action"].max() == pytest.approx(0.95)
    with pytest.raises(InputError, match="actions has no rows"):
        load(arrays | {"actions": np.float32(1)})


def test_a_stable_baselines3_buffer_has_scaled_actions_and_an_axis_of_environments(load):
    theirs = BARE | {"dones": 1.0 * (ENDED | CUT), "timeouts": 1.0 * CUT}
    theirs = {name: x[:, None] for name, x in theirs.items() if x is not None}
    assert ends(load(theirs)) == WHOLE
    with pytest.raises(InputError, match=r"fill \[-1, 1\].*data.rescale_actions"):
        load(theirs, (SPACES[0], box(1, 2)))
    rows = load(theirs, (SPACES[0], box(1, 2)), rescale_actions=True)
    assert rows["action"].flatten().tolist() == [2, -2, 1, 0, 0, 0, 0]
    two = {name: x.repeat(2, 1) for name, x in theirs.items()}
    with pytest.raises(InputError, match=r"np.concatenate\(x.swapaxes\(0, 1\)\)"):
        load(two)
    joined = load({name: np.concatenate(x.swapaxes(0, 1)) for name, x in two.items()})
    assert ends(joined)[:4] == [2 * x for x in WHOLE[:4]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"truncated": ~CUT}, "timeouts and truncated mean the same, and differ in row 0"),
        ({"terminated": ENDED, "masks": np.ones(7)}, "masks must be 0 just where.*row 1"),
        ({"masks": np.full(7, 0.99)}, "Row 0 of masks holds 0.99"),
    ],
)
def test_flags_that_disagree_are_refused(flags, message, load):
    with pytest.raises(InputError, match=message):
        load(clean() | flags)


def test_arrays_that_are_not_used_are_named(load):
    more = {"is_last": CUT, "masks": np.ones((7, 3)), "observations/x": CUT, "infos/qpos": CUT}
    with pytest.warns(match="are not used: ") as caught:
        assert ends(load(clean() | more)) == WHOLE
    named = str(caught[0].message).partition(": ")[2].rstrip(".").split(", ")
    assert sorted(named) == ["is_last", "masks", "observations/x"]


@pytest.mark.parametrize("name", ["terminals", "dones", "terminated", "masks"])
@pytest.mark.parametrize(
    ("lengths", "limit", "falls"),
    [
        ((4, 4), 4, []),
        ((2, 4, 3), 4, [1, 8]),
        ((12, 5, 12, 12), None, [16]),
        ((2, 2, 2, 2, 17, 17, 17), None, [1, 3, 5, 7]),
        ((2, 2, 2, 50, 50), None, [1, 3, 5]),
    ],
)
def test_time_limits_saved_as_terminal_are_refused_until_a_setting_decides(
    name, lengths, limit, falls, load
):
    arrays, last = counted(*lengths)
    arrays[name] = ~last if name == "masks" else last
    cause = f"{name} says .* reaches {max(lengths)} steps.*time limit.*data.limit_is_terminal"
    with pytest.raises(InputError, match=cause):
        load(arrays, time_limit=limit)
    for answer, terminated in ((False, falls), (True, np.flatnonzero(last).tolist())):
        rows = load(arrays, time_limit=limit, limit_is_terminal=answer)
        assert rows_of(rows, "terminated") == terminated
        assert rows_of(rows, "done") == np.flatnonzero(last).tolist()


def test_one_episode_of_a_round_length_is_cut_if_the_user_says_that_there_is_a_limit(load):
    arrays, last = counted(2, 50, 2)
    rows = load(arrays | {"terminals": last}, limit_is_terminal=False)
    assert (rows_of(rows, "terminated"), rows_of(rows, "truncated")) == ([1, 53], [51])


def test_terminals_that_also_mark_the_timeouts_are_refused(load):
    arrays, last = counted(2, 3, 3)
    arrays |= {"terminals": last, "timeouts": last & (np.arange(8) > 1)}
    with pytest.raises(InputError, match=r"at every timeout.*data\.limit_is_terminal"):
        load(arrays)
    assert rows_of(load(arrays, limit_is_terminal=False), "terminated") == [1]


@pytest.mark.parametrize(
    ("lengths", "limit", "answer"),
    [
        ((12, 12, 12), 50, "auto"),
        ((1, 1, 1, 1), None, "auto"),
        ((11, 12, 13), None, "auto"),
        ((11, 12, 13), 50, False),
    ],
)
def test_tasks_that_end_before_any_limit_stay_terminal(lengths, limit, answer, load):
    arrays, last = counted(*lengths)
    rows = load(arrays | {"terminals": last}, time_limit=limit, limit_is_terminal=answer)
    assert len(rows_of(rows, "terminated")) == len(lengths)


def test_a_fall_on_the_last_step_stays_terminal_where_other_episodes_are_cut(load):
    arrays, _ = counted(4, 4, 4)
    rows = load(arrays | {"terminals": np.arange(12) == 7}, time_limit=4)
    assert (rows_of(rows, "terminated"), rows_of(rows, "truncated")) == ([7], [3, 11])


def test_successes_that_come_just_in_time_stay_terminal(load):
    arrays, last = counted(3, 4, 3, 4, 3)
    rows = load(arrays | {"terminals": last, "timeouts": np.isin(range(17), [6, 13])}, time_limit=4)
    assert rows_of(rows, "terminated") == [2, 6, 9, 13, 16]


def played(name, episodes, limit):
    env, steps = gym.make(name, max_episode_steps=limit), []
    env.action_space.seed(0)
    for seed in range(episodes):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            following, reward, ended, cut, _ = env.step(action := env.action_space.sample())
            steps.append((observation, action, reward, following, ended, cut))
            observation, is_over = following, ended or cut
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    return arrays, (env.observation_space, env.action_space)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1", "Taxi-v4"])
@pytest.mark.parametrize("has_timeouts", [True, False])
def test_real_logs_load_in_any_order_and_their_damaged_copies_do_not(name, has_timeouts, load):
    arrays, sides = played(name, 12, 20)
    arrays = {key: x for key, x in arrays.items() if has_timeouts or key != "timeouts"}
    now, following, count = (
        arrays["observations"],
        arrays["next_observations"],
        len(arrays["rewards"]),
    )
    for order in (np.arange(count), np.random.default_rng(0).permutation(count)):
        is_open = "timeouts" not in arrays and (np.diff(order) != 1).any()
        answer = {"limit_is_terminal": True} if is_open else {}
        rows = load({key: x[order] for key, x in arrays.items()}, sides, time_limit=20, **answer)
        assert np.array_equal(rows["next", "observation"], following[order])
    padded = {key: np.concatenate([x, *[np.zeros_like(x)] * 4]) for key, x in arrays.items()}
    for damaged, message in (
        (arrays | {"next_observations": now}, "next_observations equals observations"),
        (arrays | {"observations": following}, "next_observations equals observations"),
        (arrays | {"observations": following, "next_observations": now}, "are swapped"),
        (padded, f"first {count} of its {5 * count:,} rows are real"),
        (
            padded | {"next_observations": None, "timeouts": np.zeros(5 * count)},
            f"first {count} of",
        ),
    ):
        with pytest.raises(InputError, match=message):
            load(damaged, sides)


def test_one_entry_that_was_not_copied_is_named_and_a_goal_that_stays_is_not(load):
    arrays, last = counted(5, 5, 5)
    place, goal = arrays.pop("observations"), np.arange(15) // 5
    arrays |= {"observations/place": place, "observations/goal": goal, "next_observations": None}
    arrays |= {"next_observations/place": place + 1, "next_observations/goal": goal}
    arrays |= {"terminals": np.zeros(15), "timeouts": last}
    sides = spaces.Dict(place=box(1), goal=box(1)), box(1)
    order = np.random.default_rng(0).permutation(15)
    assert len(load({k: x[order] for k, x in arrays.items() if x is not None}, sides)) == 15
    with pytest.raises(InputError, match="next_observations/place equals observations/place"):
        load(arrays | {"next_observations/place": place}, sides)


def test_zeros_that_pad_each_episode_are_refused(load):
    arrays, last = counted(2, 4, 3)
    arrays = {k: np.insert(x, [2, 2, 9], 0) for k, x in (arrays | {"terminals": last}).items()}
    with pytest.raises(InputError, match=r"Only 9 of its 12 rows are real.*first row 2"):
        load(arrays)


@pytest.mark.parametrize("has_timeouts", [True, False])
def test_steps_into_the_next_episodes_first_observation_are_dropped(has_timeouts, load):
    arrays, last = counted(4, 4, 4, 4)
    arrays |= {"terminals": np.zeros(16), "timeouts": last if has_timeouts else None}
    arrays["next_observations"][:-1] = arrays["observations"][1:]
    with pytest.warns(match="3 steps at time limits are left out"):
        rows = load(arrays, time_limit=4)
    assert len(rows) == 13 and (rows["next", "observation"] == rows["observation"] + 1).all()
    assert rows_of(rows, "truncated") == [2, 5, 8, 12]


def test_a_task_that_goes_on_past_its_timeouts_keeps_every_step(load):
    arrays = counted(16)[0] | {"terminals": np.zeros(16)}
    assert len(load(arrays, time_limit=4)) == 16
    with pytest.warns(match="first observation of the following"):
        assert len(load(arrays | {"timeouts": np.arange(16) % 4 == 3})) == 16


def test_a_clock_that_wraps_round_is_no_reset(load):
    charge = np.cumsum(np.random.default_rng(0).choice([-1, 0, 1], 25))
    states = np.stack([np.arange(25) % 6, charge], 1)
    is_midnight = states[1:, 0] == 0
    arrays = {"observations": states[:-1], "next_observations": states[1:], "actions": np.zeros(24)}
    arrays |= {"rewards": -1.0 * is_midnight, "terminated": np.zeros(24), "truncated": is_midnight}
    with pytest.warns(match="first observation of the following"):
        rows = load(arrays, (box(2, 30), box(1)))
    assert len(rows) == 24 and rows["next", "reward"].sum() == -4


def test_hindsight_refuses_terminal_steps_whose_achieved_goal_was_not_saved(load):
    sides = spaces.Dict(achieved_goal=box(1), desired_goal=box(1)), box(1)
    arrays = {"observations/achieved_goal": [0, 1, 2], "observations/desired_goal": [3] * 3}
    arrays |= {"actions": [0] * 3, "rewards": [-1, -1, 0], "dones": [0, 0, 1]}
    rows, hindsight = load(arrays, sides), GoalHindsight(SPARSE)
    assert torch.equal(MixedBuffer(3, rows, batch_size=2).logged[:]["action"], rows["action"])
    own, logged = (ReplayStorage(3, hindsight=hindsight) for _ in range(2))
    with pytest.raises(InputError, match="Save next_observations"):
        MixedBuffer(own, rows, batch_size=2, logged_storage=logged)


def test_memory_refuses_shuffled_rows(load):
    arrays = counted(9)[0] | {"terminals": np.zeros(9)}
    rows = load({name: x[[0, 2, 4, 6, 8]] for name, x in arrays.items()})
    own, logged = (ReplayStorage(5, window=2) for _ in range(2))
    with pytest.raises(InputError, match="do not go on from the row before"):
        MixedBuffer(own, rows, batch_size=2, logged_storage=logged)


@pytest.mark.parametrize("masks", [np.ones(7), ~np.roll(ENDED, 1)], ids=["validity", "shifted"])
def test_masks_cannot_overrule_terminals_that_have_timeouts_beside_them(masks, load):
    with pytest.raises(InputError, match="masks must be 0 just where.*row 1"):
        load(clean() | {"masks": masks})


def test_masks_that_stop_values_at_every_timeout_are_doubted(load):
    arrays, last = counted(12, 5, 12, 12)
    timeouts = last & (np.arange(41) != 16)
    arrays |= {"masks": ~last, "timeouts": timeouts}
    with pytest.raises(InputError, match="masks says that no value follows at every timeout"):
        load(arrays)
    assert rows_of(load(arrays, limit_is_terminal=False), "terminated") == [16]


def played_in_turn(name, limit, copies=1, steps=200):
    """Random play in a vector environment, as arrays [steps x copies], and its spaces."""
    env, rows = gym.make_vec(name, copies, "sync", max_episode_steps=limit), []
    env.action_space.seed(0)
    observation = env.reset(seed=0)[0]
    for _ in range(steps):
        following, reward, ended, cut, _ = env.step(action := env.action_space.sample())
        rows.append((observation, action, reward, following, ended, cut))
        observation = following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return arrays, (env.single_observation_space, env.single_action_space)


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 500), ("Pendulum-v1", 20)])
def test_steps_that_a_vector_environment_spends_on_resets_are_dropped(name, limit, has_next, load):
    arrays, sides = played_in_turn(name, limit)
    is_real = ~np.roll(arrays["terminals"] | arrays["timeouts"], 1)
    assert is_real[0] and (~is_real).sum() > 3
    if not has_next:  # Nothing follows the last row.
        is_real[-1] = False
    real = {name: x[is_real] for name, x in arrays.items()}
    given = arrays if has_next else arrays | {"next_observations": None}
    assert_same(load(given, sides).to_dict(), load(real, sides).to_dict())


@pytest.mark.parametrize("has_next", [True, False])
def test_resets_are_found_among_one_hot_observations(has_next, load):
    arrays, (_, actions) = played_in_turn("FrozenLake-v1", 10, steps=400)
    arrays |= {x: np.eye(16)[arrays[x]] for x in ("observations", "next_observations")}
    is_real = ~np.roll(arrays["terminals"] | arrays["timeouts"], 1)
    is_real[0] = True
    real = {name: x[is_real] for name, x in arrays.items()}
    for given in (arrays, real):
        given = given if has_next else given | {"next_observations": None}
        firsts = load(given, (box(16), actions))["observation"].argmax(1)
        assert not np.isin(firsts, (5, 7, 11, 12, 15)).any()  # No step leaves a hole or the goal.
        assert len(firsts) > 0.9 * is_real.sum()


@pytest.mark.parametrize("copies", [2, 7, 32])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_environments_that_take_turns_are_refused_without_next_observations(name, copies, load):
    arrays, sides = played_in_turn(name, 200, copies, steps=100)
    with pytest.raises(InputError, match=f"as if {copies} environments took turns"):
        load(arrays | {"next_observations": None}, sides)


@pytest.mark.parametrize(("period", "drift"), [(2, 0), (4, 0.05), (5, 0.1), (7.3, 0), (7.3, 0.1)])
def test_a_motion_that_repeats_is_not_taken_for_environments_in_turn(period, drift, load):
    (arrays, last), random = counted(400), np.random.default_rng(0)
    phase = np.cumsum(2 * np.pi / period + random.normal(0, drift, 400))
    wave = np.cos(phase) + random.normal(0, 0.01, 400)
    arrays |= {"observations": wave, "next_observations": None, "timeouts": last}
    rows = load(arrays | {"terminals": np.zeros(400)})
    assert rows["next", "observation"].flatten().tolist() == pytest.approx(wave[1:], abs=1e-6)


def test_unpaid_rows_after_the_ends_are_refused_where_nothing_else_tells_what_they_are(load):
    arrays, last = counted(5, 9, 9, 9, 9)
    arrays |= {"observations": np.random.default_rng(0).random(41), "next_observations": None}
    arrays |= {"rewards": 1.0 * ~np.append(False, last[:-1]), "timeouts": last}
    with pytest.raises(InputError, match="may be first steps, or steps that a vector"):
        load(arrays | {"terminals": np.zeros(41)})


def test_episodes_of_one_length_below_the_environment_s_limit_are_doubted_too(load):
    arrays, last = counted(19, 19, 19)
    with pytest.raises(InputError, match="reaches 19 steps, which looks like a time limit"):
        load(arrays | {"terminals": last}, time_limit=20)
