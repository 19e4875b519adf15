"""HDF5 files in D4RL's and robomimic's layouts."""

import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

from tests.datasets.test_layouts import counted, played, rows_of
from tests.helpers import assert_same, box, train
from trl_components.datasets import load_dataset
from trl_components.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COUNTING = box(1, np.inf), box(1)
ARM = spaces.Dict(place=box(1, np.inf), camera=spaces.Box(0, 255, (4, 4, 3), np.uint8)), box(2)


@pytest.fixture
def write(tmp_path):
    def written(arrays, name="data.hdf5"):
        with h5py.File(tmp_path / name, "w") as file:
            file.update({key: x for key, x in arrays.items() if x is not None})
        return tmp_path / name

    return written


def flat(*lengths):
    arrays, last = counted(*lengths)
    return arrays | {"terminals": np.zeros_like(last), "timeouts": last}


@pytest.mark.parametrize("has_next", [True, False])
def test_d4rls_file_gives_what_its_arrays_give(has_next, write, tmp_path):
    env, arrays = gym.make("Pendulum-v1"), played("Pendulum-v1", 3, 20)[0]
    arrays = {name: x for name, x in arrays.items() if has_next or not name.startswith("next")}
    np.savez(tmp_path / "data.npz", **arrays)
    arrays |= {name: np.float32(arrays[name])[:, None] for name in ("rewards", "terminals")}
    arrays |= {"infos/qpos": np.ones((60, 2)), "metadata/policy/fc0/weight": np.ones((5, 3))}
    arrays |= {"metadata/algorithm": "SAC", "metadata/iteration": 7}
    sides = env.observation_space, env.action_space
    expected = load_dataset(tmp_path / "data.npz", *sides).to_dict()
    for name in ("data.hdf5", "no suffix"):
        assert_same(load_dataset(write(arrays, name), *sides).to_dict(), expected)
    assert load_dataset(write(arrays), *sides, info_keys=["qpos"])["next", "info", "qpos"].all()


def test_without_timeouts_the_environments_limit_cuts_the_episodes(write):
    arrays = flat(4, 2, 4, 4) | {"timeouts": None, "next_observations": None}
    arrays["terminals"][5] = True
    with pytest.raises(InputError, match="no array 'timeouts'"):
        load_dataset(write(arrays), *COUNTING)
    with pytest.warns(match="cut after 4 steps"):
        rows = load_dataset(write(arrays), *COUNTING, time_limit=4)
    assert (rows_of(rows, "terminated"), rows_of(rows, "truncated")) == ([4], [2, 7, 10])
    moves = (rows["next", "observation"] - rows["observation"]).flatten()
    assert moves.tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1]


def test_text_of_any_length_is_read(write):
    words = np.array(["go left", "stop"], h5py.string_dtype())
    arrays = flat(2) | {"infos/said": words}
    said = load_dataset(write(arrays), *COUNTING, info_keys=["said"])["next", "info"]
    assert bytes(next(iter(said.values()))[1].tolist()).rstrip(b"\0") == b"stop"


def demos(*episodes, has_next=True):
    """Each is its `dones` and its rewards. Demo n's place counts up from 100 n."""
    arrays = {}
    for number, (dones, rewards) in enumerate(episodes):
        steps = len(dones)
        places = 100.0 * number + np.arange(steps + 1)[:, None]
        demo = {"actions": np.full((steps, 2), 0.5), "states": np.ones((steps, 9))}
        demo |= {"dones": np.array(dones), "rewards": np.array(rewards, float)}
        for side, rows in {"obs": slice(-1), "next_obs": slice(1, None)}.items():
            if has_next or side == "obs":
                demo[f"{side}/place"] = places[rows]
                demo[f"{side}/camera"] = np.full((steps, 4, 4, 3), number, np.uint8)
        arrays |= {f"data/demo_{number}/{name}": x for name, x in demo.items()}
    return arrays


WON, LOST, LATE = ([0, 1, 1], [0, 1, 1]), ([0, 0, 1], [0, 0, 0]), ([0, 0, 1], [0, 0, 1])


def test_demos_come_in_the_order_of_their_numbers_and_filter_keys_pick_some(write):
    path = write(demos(*[WON] * 12) | {"mask/train": np.array(["demo_10", "demo_2"], "S")})
    rows = load_dataset(path, *ARM)
    assert rows["place"][::3, 0].tolist() == list(range(0, 1200, 100))
    assert rows["camera"][::3, 0, 0, 0].tolist() == list(range(12))
    assert (rows["next", "place"] == rows["place"] + 1).all()
    assert load_dataset(path, *ARM, filter_key="train")["place"][::3, 0].tolist() == [200, 1000]
    with pytest.raises(InputError, match="Did you mean 'train'"):
        load_dataset(path, *ARM, filter_key="trian")
    with pytest.raises(InputError, match="Only robomimic's files have filter keys"):
        load_dataset(write(flat(3)), *COUNTING, filter_key="train")


@pytest.mark.parametrize(
    ("episodes", "answer", "terminated", "truncated"),
    [
        ([WON, ([0, 0, 0], [0, 0, 0]), LATE], "auto", [1, 2, 8], [5]),
        ([([0, 1, 0], [0, 1, 0]), LATE], "auto", [1, 5], [2]),
        ([WON, LOST, LATE], "auto", [1, 2, 8], [5]),
        ([WON, LOST], True, [1, 2, 5], []),
        ([LATE, LATE], True, [2, 5], []),
        ([LATE, LATE], False, [], [2, 5]),
        ([WON, WON], False, [1, 2, 4, 5], []),
        ([([0, 1, 1], [3, 2, 1]), LOST], False, [1, 2], [5]),
    ],
)
def test_a_success_is_terminal_and_a_demo_that_stops_is_not(
    episodes, answer, terminated, truncated, write
):
    rows = load_dataset(write(demos(*episodes)), *ARM, limit_is_terminal=answer)
    assert (rows_of(rows, "terminated"), rows_of(rows, "truncated")) == (terminated, truncated)


def test_without_next_obs_no_step_leads_into_another_demo(write):
    rows = load_dataset(write(demos(LOST, WON, LOST, has_next=False)), *ARM)
    assert rows["place"].flatten().tolist() == [0, 1, 100, 101, 102, 200, 201]
    goes_on = ~rows["next", "terminated"]
    assert (rows["next", "place"] == rows["place"] + 1)[goes_on].all() and goes_on.sum() == 5


def test_a_gym_environments_one_array_trains_a_run(write, tmp_path):
    arrays = {k.replace("place", "flat"): x for k, x in demos(WON, WON).items() if "cam" not in k}
    arrays |= {k: x[:, :1] for k, x in arrays.items() if k.endswith("actions")}
    path = write(arrays | {"mask/one": np.array([b"demo_1"])})
    data = f"env.id=tests.toys:Corridor data.source={path} data.updates=1 total_steps=0"
    runs = (train("iql", tmp_path / x, f"{data} data.filter_key={x}") for x in ("null", "one"))
    assert len({summary["data_digest"] for summary in runs}) == 2


def without(arrays, *words):
    return {name: x for name, x in arrays.items() if not any(word in name for word in words)}


TWO = demos(WON, WON)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"episode_0/qpos": np.ones(3), "action": np.ones(3)}, "holds action, episode_0/qpos"),
        ({}, "holds no arrays"),
        (without(TWO, "obs", "rewards", "dones"), "dataset_states_to_obs.py"),
        (without(TWO, "rewards"), "data/demo_0 has no rewards"),
        (without(TWO, "demo_1/next_obs"), "Only one of data/demo_0 and data/demo_1 has next_obs"),
        (TWO | {"data/demo_1/rewards": np.ones(4)}, r"demo_1 has 3 actions, so its rewards"),
        (TWO | {"data/demo_1/actions": np.ones((0, 2))}, "demo_1 has no steps"),
        (TWO | {"data/demo_1/dones": np.array([0, 2, 1])}, "Row 4 of dones"),
        (TWO | {"data/demo_1/actions": np.full((3, 2), 7)}, "Row 3 of actions"),
        (TWO | {"data/best/actions": np.ones(3)}, "in no group data/demo_N"),
        (demos(LATE, LOST), "In 2 of its 2 demos.*data.limit_is_terminal"),
        (TWO | {"data/demo_1/up": h5py.SoftLink("/data")}, "in a circle"),
        (TWO | {"data/demo_2": h5py.SoftLink("/gone")}, "It is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(arrays, message, write):
    with pytest.raises(InputError, match=message):
        load_dataset(write(arrays), *ARM)


@pytest.mark.parametrize("kind", ["link", "soft link", "virtual", "raw"])
def test_data_in_another_file_is_refused(kind, write):
    other, path = write(flat(3), "other.hdf5"), write(flat(3) | {"rewards": None})
    with h5py.File(path, "a") as file:
        if kind == "link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif kind == "soft link":
            file["metadata"] = h5py.ExternalLink(other, "/")
            file["rewards"] = h5py.SoftLink("/metadata/rewards")
        elif kind == "raw":
            file.create_dataset("rewards", (3,), float, external=[(other, 0, 24)])
        else:
            layout = h5py.VirtualLayout((3,), float)
            layout[:] = h5py.VirtualSource(other, "rewards", (3,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(InputError, match=r"rewards points to another file, .*other.hdf5"):
        load_dataset(path, *COUNTING)


def test_a_virtual_array_whose_pieces_are_in_the_file_is_read(write):
    path = write(flat(3) | {"rewards": None, "virtual/0/rewards": np.array([4.0, 5, 6])})
    with h5py.File(path, "a") as file:
        layout = h5py.VirtualLayout((3,), float)
        layout[:] = h5py.VirtualSource(".", "virtual/0/rewards", (3,))
        file.create_virtual_dataset("rewards", layout)
    assert load_dataset(path, *COUNTING)["next", "reward"].flatten().tolist() == [4, 5, 6]
    with h5py.File(path, "a") as file:
        del file["virtual"]
    with pytest.raises(InputError, match="It is damaged"):
        load_dataset(path, *COUNTING)


@pytest.mark.parametrize(("arrays", "name"), [(flat(3), "actions"), (demos(WON), "obs/camera")])
def test_data_too_large_for_memory_is_refused_before_it_is_read(arrays, name, write):
    name = name if name in arrays else f"data/demo_0/{name}"
    with h5py.File(path := write(arrays | {name: None}), "a") as file:
        file.create_dataset(name, (3, 10**7, 10**7), np.uint8, chunks=(1, 9, 9))
    with pytest.raises(InputError, match=r"It holds 300,000.0 GB"):
        load_dataset(path, *ARM)


def test_a_damaged_or_missing_file_and_a_missing_extra_are_named(write, tmp_path, monkeypatch):
    path = write(flat(300) | {"rewards": None})
    with h5py.File(path, "a") as file:
        rewards = file.create_dataset("rewards", data=np.arange(300.0), compression="gzip")
        start = rewards.id.get_chunk_info(0).byte_offset + 20
    whole = path.read_bytes()
    for content in (whole[: len(whole) // 2], whole[:start] + bytes(9) + whole[start + 9 :], b"hi"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="It is damaged"):
            load_dataset(path, *COUNTING)
    with pytest.raises(InputError, match="There is no file"):
        load_dataset(tmp_path / "none.h5", *COUNTING)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="the 'hdf5' extra"):
        load_dataset(path, *COUNTING)
