"""Logged data in each format, and as people save it."""

import json
import tracemalloc

import minari
import numpy as np
import pytest
from gymnasium import spaces

from tests import odd_envs
from tests.helpers import assert_same, box, refusal, train
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector
from trl_components.data import MixedBuffer
from trl_components.datasets import load_dataset, write_minari
from trl_components.errors import InputError
from trl_components.text import bytes_as_text

SPACES = box(1, 99), box(1)


@pytest.fixture(autouse=True)
def _own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def clean():
    """Three episodes: 0 1 ends, 10 11 12 times out, and 20 21 is still open."""
    observations = np.float32([0, 1, 10, 11, 12, 20, 21])[:, None]
    return {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": np.float32([1, -1, 0.5, 0, 0, 0, 0])[:, None],
        "rewards": np.arange(7, dtype=np.float32),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }


def loaded(folder, sides=SPACES, **changes):
    arrays = {name: x for name, x in (clean() | changes).items() if x is not None}
    np.savez_compressed(folder / "data.npz", **arrays)
    return load_dataset(folder / "data.npz", *sides)


def ends(rows):
    keys = ["observation", *(("next", x) for x in ("observation", "terminated", "truncated"))]
    return [rows[key].flatten().int().tolist() for key in (*keys, ("collector", "traj_ids"))]


WHOLE = [
    [0, 1, 10, 11, 12, 20, 21],
    [1, 2, 11, 12, 13, 21, 22],
    [0, 1, 0, 0, 0, 0, 0],
    [0, 0, 0, 0, 1, 0, 1],
    [0, 0, 1, 1, 1, 2, 2],
]


def test_the_ends_of_episodes_in_arrays(tmp_path):
    assert ends(loaded(tmp_path)) == WHOLE
    rows = loaded(tmp_path, next_observations=None)
    assert rows["next", "reward"].flatten().tolist() == [0, 1, 2, 3, 5]
    assert ends(rows) == [
        [0, 1, 10, 11, 20],
        [1, 1, 11, 12, 21],
        [0, 1, 0, 0, 0],
        [0, 0, 0, 1, 1],
        [0, 0, 1, 1, 2],
    ]


def test_the_ends_of_episodes_in_a_dataset_that_minari_wrote(tmp_path):
    data, buffers = clean(), []
    for rows in (slice(0, 2), slice(2, 5), slice(5, 7)):
        seen = np.concatenate([data["observations"][rows][:1], data["next_observations"][rows]])
        rest = [data[name][rows] for name in ("actions", "rewards", "terminals", "timeouts")]
        buffers.append(minari.data_collector.EpisodeBuffer(None, None, None, seen, *rest))
    minari.create_dataset_from_buffers(
        "lab/three-v0", buffers, observation_space=SPACES[0], action_space=SPACES[1]
    )
    for source in ("lab/three-v0", tmp_path / "minari/lab/three-v0"):
        assert_same(load_dataset(source, *SPACES).to_dict(), loaded(tmp_path).to_dict())


def test_the_ends_of_episodes_in_a_run_whose_replay_has_wrapped(tmp_path):
    settings = "env.id=tests.toys:Counter-v0 env.kwargs={limit:3,terminates:true} env.num_envs=2"
    train("sac", tmp_path, f"{settings} replay.capacity=10 total_steps=80")
    assert ends(load_dataset(tmp_path, box(1), box(1))) == [
        [2, 2, 0, 1, 2, 0, 1, 2, 0, 0],
        [3, 3, 1, 2, 3, 1, 2, 3, 1, 1],
        [1, 1, 0, 0, 1, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0, 1, 1],
        [0, 1, 2, 2, 2, 3, 3, 3, 4, 5],
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {name: x.astype(np.float64) for name, x in clean().items()},
        {name: x.astype(">f4") for name, x in clean().items()},
        {
            name: clean()[name].astype(np.int64)[:, None]
            for name in ("terminals", "timeouts", "rewards")
        },
        {"actions": clean()["actions"][:, 0] + np.float32([1e-5, -1e-4, 0, 0, 0, 0, 0])},
        {"timeouts": None, "notes": np.array([{"a": 1}]), "infos/qpos": np.zeros(3)},
    ],
    ids=["float64", "big-endian", "columns", "rounding", "no timeouts and more"],
)
@pytest.mark.filterwarnings("ignore:These arrays of the data are not used. notes.$")
def test_files_as_people_save_them(changes, tmp_path):
    assert_same(loaded(tmp_path, **changes).to_dict(), loaded(tmp_path).to_dict())


def with_value(name, row, value):
    array = clean()[name].astype(np.float64)
    array[row] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("rewards", 3, np.nan), "Row 3 of rewards holds nan, which is not finite"),
        (with_value("observations", 5, 1e300), "Row 5 of observations holds 1e.300"),
        (with_value("actions", 2, 1.1), "Row 2 of actions holds 1.1.*outside Box"),
        (with_value("terminals", 6, 0.99), "Row 6 of terminals holds 0.99, which is neither"),
        ({"rewards": np.zeros(6)}, "rewards has 6 rows, and actions has 7"),
        ({"observations": np.zeros((7, 2))}, r"observations have the shape \(2,\), not \(1,\)"),
        ({"terminals": None, "terminal": np.zeros(7)}, "no array 'terminals'. Did you mean"),
        ({"timeouts": None, "next_observations": None}, "no array 'timeouts'"),
        ({"observations": np.array([{"a": 1}] * 7)}, "observations from .*Python objects"),
        ({"rewards": np.array(["1"] * 7)}, "rewards must hold numbers"),
        ({"actions": np.zeros((0, 1))}, "actions has no rows"),
        ({"next_observations": None, "next_obs": np.zeros(7)}, "Name it 'next_observations'"),
    ],
)
def test_anything_else_is_refused_with_its_array_row_and_cause(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, **changes)


def long_log():
    """3,000 rows, which are checked in several pieces. Every 7th ends, and every 11th times out."""
    count = np.arange(3_000)
    flags = {"terminals": count % 7 == 6, "timeouts": count % 11 == 10}
    return {"observations": count, "actions": count / 3_000, "rewards": -count, **flags}


def test_next_observations_are_found_across_the_pieces_of_a_long_log(tmp_path):
    rows = loaded(tmp_path, next_observations=None, **long_log())
    kept = [t for t in range(2_999) if t % 11 != 10 or t % 7 == 6]
    now, following, ended, cut, _ = ends(rows)
    assert now == kept and following == [t + (t % 7 != 6) for t in kept]
    assert ended == [t % 7 == 6 for t in kept]
    assert cut == [t % 7 != 6 and t + 1 not in kept for t in kept]
    assert rows["next", "reward"].flatten().tolist() == [-t for t in kept]
    assert np.allclose(rows["action"].flatten() * 3_000, kept)


def test_a_bad_row_in_a_later_piece_is_named_by_its_place_in_the_file(tmp_path):
    log = long_log()
    log["actions"][2_500] = -3
    with pytest.raises(InputError, match="Row 2500 of actions holds -3"):
        loaded(tmp_path, next_observations=None, **log)


def test_text_in_info_is_kept_letter_for_letter(tmp_path):
    events = ["Tür!", "", *["ok"] * 5]
    np.savez(path := tmp_path / "data.npz", **clean(), **{"infos/event": events})
    stored = load_dataset(path, *SPACES, info_keys=["event"])["next", "info", "event.utf8"]
    assert [bytes_as_text(row) for row in stored.numpy()] == events
    np.savez(path, **clean(), **{"infos/event": [*events[:6], "x" * 65]})
    with pytest.raises(InputError, match=r"Row 6 of infos/event .* longer than 64 bytes"):
        load_dataset(path, *SPACES, info_keys=["event"])


def test_actions_that_were_logged_in_other_units_are_refused_or_rescaled(tmp_path):
    write_minari("unit-v0", loaded(tmp_path), *SPACES)
    sides = SPACES[0], spaces.Box(0, 4, (1,))
    with pytest.raises(InputError, match=r"with actions in Box\(-1.0, 1.0.*data.rescale_actions"):
        load_dataset("unit-v0", *sides)
    rescaled = load_dataset("unit-v0", *sides, rescale_actions=True)
    assert rescaled["action"].flatten().tolist() == [4, 0, 3, 2, 2, 2, 2]
    as_they_stand = load_dataset("unit-v0", SPACES[0], box(1, 2), rescale_actions=False)
    assert as_they_stand["action"].flatten().tolist() == [1, -1, 0.5, 0, 0, 0, 0]
    write_minari("own-v0", rescaled, *sides)
    with pytest.warns(match="used as they stand"):
        assert load_dataset("own-v0", SPACES[0], box(1, 9))["action"][0] == 4


def test_a_gap_in_what_is_written_starts_another_episode(tmp_path):
    write_minari("gap-v0", loaded(tmp_path)[[0, 1, 2, 4]], *SPACES)
    seen = [x.observations.flatten().tolist() for x in minari.load_dataset("gap-v0")]
    assert seen == [[0, 1, 2], [10, 11], [12, 13]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_steps": 9}, "episodes have 7 steps, and its metadata counts 9"),
        ({"action_space": None}, "lacks the spaces"),
    ],
)
def test_a_minari_dataset_with_wrong_metadata_is_refused(changes, message, tmp_path):
    path = write_minari("bad-v0", loaded(tmp_path), *SPACES) / "data/metadata.json"
    described = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: x for name, x in described.items() if x is not None}))
    with pytest.raises(InputError, match=message):
        load_dataset("bad-v0", *SPACES)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("none.npz", "No such file"),
        ("text.npz", "not a whole .npz file"),
        ("none", "no file or folder"),
        ("none-v0", "minari download"),
    ],
)
def test_a_source_that_is_not_there_or_is_no_data(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.npz").write_text("hello")
    with pytest.raises(InputError, match=message):
        load_dataset(name, *SPACES)


def test_rows_reach_replay_within_twice_their_own_memory(tmp_path):
    rows = 50_000
    seen = np.random.default_rng(0).random((rows + 1, 17), np.float32)
    flags = {"terminals": np.arange(rows) % 1000 == 0, "timeouts": np.zeros(rows, bool)}
    arrays = {"observations": seen[:-1], "next_observations": seen[1:], "actions": seen[1:, :6]}
    np.savez(tmp_path / "data.npz", **arrays, rewards=seen[1:, 0], **flags)
    tracemalloc.start()
    logged = load_dataset(tmp_path / "data.npz", box(17), box(6), limit_is_terminal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    replay = MixedBuffer(1, logged, batch_size=1)
    assert peak < 1.5 * (tmp_path / "data.npz").stat().st_size
    assert replay.logged.storage._columns.tensors["observation",] is logged["observation"]


def test_nested_observations_images_and_text_pass_through_minari_unchanged():
    inner = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 255, (40, 40, 3), np.uint8)])
    space = spaces.Dict([("reward", inner), (7, box(2)), ("order", spaces.Text(4, charset="ab"))])
    collector = GymCollector(odd_envs.Scripted(space), frames_per_batch=10, seed=0)
    steps, words = collector.collect()[0], {"vocabulary": collector.vocabulary}
    write_minari("nested-v0", steps, space, box(1), **words)
    assert minari.load_dataset("nested-v0").total_episodes == 2
    assert_same(load_dataset("nested-v0", space, box(1), **words).to_dict(), steps.to_dict())


def test_the_command_writes_replay_and_rollouts_that_minari_loads(tmp_path, capsys):
    train("td3", tmp_path / "run", "env.kwargs.max_episode_steps=30")
    cli.main(["dataset", str(tmp_path / "run"), "lab/replay-v0"])
    assert [len(episode) for episode in minari.load_dataset("lab/replay-v0")] == [30, 30, 30, 10]
    assert "exists" in refusal(capsys, ["dataset", tmp_path / "run", "lab/replay-v0"])
    assert "looks like" in refusal(capsys, ["dataset", tmp_path / "run", "no version"])
    policy = load_policy(tmp_path / "run")
    for name, options in (("greedy-v0", []), ("noisy-v0", ["--sample"])):
        cli.main(["dataset", str(tmp_path / "run"), name, "--episodes", "5", *options])
        episodes = list(minari.load_dataset(name))
        own = policy.act(episodes[4].observations[:-1])
        assert len(episodes) == 5 and np.allclose(episodes[4].actions, own, atol=1e-5) != bool(
            options
        )


def test_a_continual_td3_policy_is_sampled_with_its_noise(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    scenario = "env.kwargs.max_episode_steps=30 tasks=[{name:only}] algorithm=td3"
    train("continual", tmp_path / "run", f"{scenario} total_steps=60")
    cli.main(["dataset", str(tmp_path / "run"), "noisy-v0", "--episodes", "3", "--sample"])
    policy = load_policy(tmp_path / "run")
    noise = [x.actions - policy.act(x.observations[:-1]) for x in minari.load_dataset("noisy-v0")]
    assert np.std(noise) == pytest.approx(0.2, abs=0.05)  # A tenth of the bound of 2.
