import collections

import numpy as np
import pytest
import torch
from gymnasium import ObservationWrapper, spaces
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tests.helpers import episode
from tests.toys import Counter
from trl_components import functional
from trl_components.collectors import GymCollector
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage, RewardScaler
from trl_components.data.storage import sizing
from trl_components.data.storage.allocation import Allocator
from trl_components.errors import InputError, NonFiniteError


def filled(data, capacity=100, chunk=None, sampler=None, **options):
    buffer = ReplayBuffer(ReplayStorage(capacity, **options), batch_size=8, sampler=sampler)
    for part in data.split(chunk or len(data)):
        buffer.extend(part)
    return buffer


@pytest.mark.parametrize("memmap", [False, True])
def test_the_ring_keeps_the_newest_steps(memmap, tmp_path):
    buffer = filled(episode([0] * 11), 4, chunk=7, scratch_dir=tmp_path if memmap else None)
    batches = list(buffer.batches(20))
    assert [len(batch) for batch in batches] == [8] * 20
    drawn = torch.cat(batches)
    assert set(drawn["observation"].flatten().tolist()) == {7, 8, 9, 10}
    assert torch.equal(buffer.storage[drawn["index"]]["observation"], drawn["observation"])


@pytest.mark.parametrize(
    ("end", "targets"),
    [("terminated", [14.25, 1.75, 1.5, 1]), ("truncated", [14.25, 14.25, 26.5, 51])],
)
def test_n_step_targets_at_an_episodes_end(end, targets):
    data = torch.cat([episode([1] * 4, end=end), episode([100] * 4, traj=1)])
    batch = filled(data, n_step=3, gamma=0.5, one_step=True).storage[:4]
    discount = functional.discount(
        0.5, batch["next", "terminated"][:, 0], batch["steps_to_next_obs"]
    )
    assert (batch["next", "reward"][:, 0] + 100 * discount).tolist() == targets
    assert batch["next", "observation"].flatten().tolist() == [3, 4, 4, 4]
    assert batch["next", "done"].flatten().tolist() == [0, 1, 1, 1]
    assert (batch["one_step"] == data["next"][:4]).all()


def test_n_step_does_not_depend_on_the_size_of_writes():
    data = torch.cat([episode(range(n), traj=n, end="terminated") for n in (2, 9, 1)])
    first, *others = (
        filled(data, chunk=chunk, n_step=3, gamma=0.5).storage[:] for chunk in (1, 3, 12)
    )
    assert len(first) == 12 and all((first == other).all() for other in others)


STEPS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([None] * 4 + ["terminated", "truncated"])),
    min_size=1,
    max_size=60,
)


@given(STEPS, st.integers(1, 30), st.integers(2, 5), st.integers(1, 9), st.booleans())
def test_n_step_agrees_with_a_slow_reference(steps, capacity, n, chunk, reload):
    ids, rows = [0, 1, 2], []
    for time, (env, end) in enumerate(steps):
        rows.append(episode([time], traj=ids[env], end=end, start=time))
        rows[-1].rename_key_("observation", "time")
        ids[env] += 3 * (end is not None)
    buffer = filled(torch.cat(rows), capacity, chunk, n_step=n, gamma=0.5)
    if reload:
        state, buffer = (
            buffer.state_dict(),
            ReplayBuffer(ReplayStorage(capacity, n_step=n, gamma=0.5)),
        )
        buffer.load_state_dict(state)
    for sample in buffer.storage[:]:
        start = int(sample["time"])
        traj = rows[start]["collector", "traj_ids"]
        window = [t for t in range(start, len(rows)) if rows[t]["collector", "traj_ids"] == traj][
            :n
        ]
        assert sample["next", "reward"] == sum(0.5**k * t for k, t in enumerate(window))
        assert (sample["steps_to_next_obs"], sample["next", "observation"]) == (
            len(window),
            window[-1] + 1,
        )
        assert sample["next", "terminated"] == (steps[window[-1]][1] == "terminated")


def test_n_step_stays_right_over_many_wraps_of_interleaved_episodes():
    limits = iter([1, 7, 10_000])
    collector = GymCollector(lambda: Counter(next(limits)), frames_per_batch=15, num_envs=3)
    buffer = ReplayBuffer(ReplayStorage(200, n_step=4, gamma=1.0))
    for _ in range(300):
        buffer.extend(collector.collect())
        batch = buffer.storage[:]
        assert torch.equal(
            batch["next", "observation"] - batch["observation"], batch["next", "reward"]
        )
    assert set(batch["steps_to_next_obs"].tolist()) == {1, 2, 3, 4}


@pytest.mark.parametrize("num_envs", [1, 4_096])
def test_n_step_stops_at_a_termination_that_is_not_marked_as_done(num_envs):
    steps = episode([1, 2, 4, 8])
    steps["next", "terminated"][1] = True
    buffer = ReplayBuffer(ReplayStorage(4, n_step=3, gamma=1.0, num_envs=num_envs))
    buffer.extend(steps)
    after = buffer.storage[:]["next"]
    assert after["reward"][:, 0].tolist() == [3, 2, 12, 8]
    assert after["terminated"][:, 0].tolist() == [True, True, False, False]


def test_n_step_never_jumps_over_rows_that_were_left_out():
    steps = episode([1, 2, 4, 8, 16])[[0, 1, 3, 4]]
    with pytest.raises(InputError, match="need consecutive steps"):
        ReplayBuffer(ReplayStorage(4, n_step=3, gamma=1.0)).extend(steps)
    linked, resumed = (ReplayStorage(4, n_step=3, gamma=1.0, num_envs=4_096) for _ in range(2))
    ReplayBuffer(linked).extend(steps)
    resumed.load_state_dict(linked.state_dict())
    for storage in (linked, resumed):
        assert storage[:]["next", "reward"][:, 0].tolist() == [3, 2, 24, 16]


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, key, x: buffer.set_(key, x),
        lambda buffer, key, x: buffer.set_at_(key, x, torch.arange(3)),
        lambda buffer, key, x: buffer.update_(TensorDict({key: x}, [3])),
        lambda buffer, key, x: buffer.__setitem__(key, x),
    ],
)
def test_relabelled_rewards_are_stored_or_refused(write):
    plain, spanning = (ReplayBuffer(ReplayStorage(5, n_step=n, gamma=1.0)) for n in (1, 2))
    for buffer in (plain, spanning):
        buffer.extend(episode([1, 2, 3]))
    write(plain, ("next", "reward"), torch.tensor([[7.0], [8], [9]]))
    plain.extend(episode([4], traj=1))
    assert plain[:]["next", "reward"][:, 0].tolist() == [7, 8, 9, 4]
    with pytest.raises(InputError, match="cannot be replaced"):
        write(spanning, ("next", "reward"), torch.zeros(3, 1))


class Frames(ObservationWrapper):
    """Pictures whose first pixel is the step number, and which never repeat."""

    def __init__(self, env, side):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)

    def observation(self, observation):
        frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        frame[0, 0] = observation[0] % 256
        return frame


def stacks(limit, side=4, padding="reset", **options):
    return GymCollector(
        lambda: FrameStackObservation(Frames(Counter(limit), side), 4, padding_type=padding),
        **options,
    )


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("envs", [1, 2])
def test_frames_are_the_environments_own_also_after_the_ring_wraps(padding, envs):
    collector = stacks(3, padding=padding, frames_per_batch=envs, num_envs=envs)
    shared = ReplayBuffer(ReplayStorage(8, frames={"pixels": 4}))
    plain = ReplayBuffer(8)
    for step in range(90):
        workspace = collector.collect()
        for buffer in (shared, plain):
            buffer.extend(workspace)
        if step == 40:
            state, shared = (
                shared.state_dict(),
                ReplayBuffer(ReplayStorage(8, frames={"pixels": 4})),
            )
            shared.load_state_dict(state)
        batch = shared.storage[:]
        assert (batch == plain.storage[:]).all()
        assert (batch["next", "pixels"][batch["next", "truncated"][:, 0], -1, 0, 0] == 3).all()


def test_the_frame_pool_grows_when_episodes_are_short():
    collector, buffer = (
        stacks(1, frames_per_batch=50),
        ReplayBuffer(ReplayStorage(200, frames={"pixels": 4})),
    )
    data = torch.cat([collector.collect()[0] for _ in range(12)])
    for part in data.split(50):
        buffer.extend(part)
    assert torch.equal(buffer.storage[:]["pixels"], data["pixels"][-200:])


def test_ten_thousand_atari_steps_take_about_71_megabytes():
    storage = ReplayStorage(10_000, frames={"pixels": 4}, n_step=20, gamma=0.99)
    buffer = ReplayBuffer(storage, sampler=PrioritySampler(10_000))
    for workspace in stacks(500, 84, frames_per_batch=40, total_frames=11_000, num_envs=2):
        slots = buffer.extend(workspace)
    assert 70e6 < storage.nbytes < 72.5e6
    assert torch.equal(storage[slots]["pixels"], workspace["pixels"].flatten(0, 1))


def test_priorities_give_frequencies_and_weights_in_torchrls_own_buffer():
    sampler = PrioritySampler(3, alpha=1, unit_weight="largest")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(3), sampler=sampler)
    buffer.extend(episode([0, 0]))
    assert set(buffer.sample(500)["index"].tolist()) == {0, 1}
    buffer.extend(episode([0]))
    buffer.update_priority(torch.arange(3), torch.tensor([1.0, 1, 2]))
    batch = buffer.sample(4000)
    assert batch["index"].bincount().tolist() == pytest.approx([1000, 1000, 2000], abs=2)
    assert torch.equal(batch["priority_weight"], torch.tensor([1, 1, 0.5])[batch["index"]])


@given(
    st.lists(st.tuples(st.integers(0, 4999), st.floats(1e-3, 1e3)), min_size=1, max_size=30),
    st.floats(0, 1),
)
def test_the_sampler_agrees_with_a_slow_reference(updates, alpha):
    sampler = PrioritySampler(5000, alpha=alpha, beta=0.7)
    for index, priority in updates:
        sampler.update_priority(torch.tensor(index), torch.tensor(priority, dtype=torch.float64))
    masses = {index: priority**alpha for index, priority in updates}
    indices, info = sampler.sample(None, 1000)
    counts = collections.Counter(indices.tolist())
    assert counts.keys() <= masses.keys()
    for index, mass in masses.items():
        assert abs(counts[index] - 1000 * mass / sum(masses.values())) < 2
    weights = np.array([masses[index] ** -0.7 for index in indices.tolist()])
    np.testing.assert_allclose(info["priority_weight"], weights / weights.mean(), rtol=1e-5)


def test_a_huge_priority_at_the_write_head_gives_a_valid_batch():
    buffer = filled(
        episode([1] * 40, end=None), sampler=PrioritySampler(100, alpha=1), n_step=20, gamma=1.0
    )
    batch = buffer.sample()
    buffer.update_tensordict_priority(
        batch[:1].update({"index": torch.tensor([38]), "td_error": torch.tensor([1e6])})
    )
    batch = buffer.sample()
    assert batch["index"].tolist() == [38] * 8
    assert (
        batch["steps_to_next_obs"].tolist() == batch["next", "reward"].flatten().tolist() == [2] * 8
    )
    buffer.extend(episode([1], start=40))
    assert set(buffer.sample()["index"].tolist()) == {38, 40}


def test_beta_rises_to_one():
    buffer, betas = filled(episode([0]), sampler=PrioritySampler(100, beta=0.5, beta_batches=2)), []
    for _ in buffer.batches(3):
        betas.append(buffer.sampler.beta)
    assert betas == [0.75, 1, 1]


def test_torchrls_dumps_and_loads_keep_everything(tmp_path):
    def build():
        storage = ReplayStorage(9, n_step=2, gamma=0.5)
        return TensorDictReplayBuffer(storage=storage, sampler=PrioritySampler(9))

    first, second = build(), build()
    first.extend(episode(range(12)))
    first.dumps(tmp_path)
    second.loads(tmp_path)
    assert (first.storage[:] == second.storage[:]).all() and len(second.sample(4)) == 4


def test_dumps_and_loads_keep_the_reward_scale(tmp_path):
    first, second = (ReplayBuffer(9, reward_scaler=RewardScaler(0.5)) for _ in range(2))
    first.extend(episode([100, -300, 200]))
    first.dumps(tmp_path)
    second.loads(tmp_path)
    assert second.reward_scaler.factor == first.reward_scaler.factor < 0.1


def test_another_collectors_episode_is_not_joined_to_an_open_one():
    buffer = filled(episode([1, 1], end=None), n_step=3, gamma=1.0)
    with pytest.raises(InputError, match="do not continue it"):
        buffer.extend(episode([100]))
    buffer.extend(episode([1], start=2))
    assert buffer.storage[0]["next", "reward"] == 3


def test_a_column_of_integers_widens_for_fractions():
    buffer = filled(episode([0]).set("cost", torch.tensor([2])))
    buffer.extend(episode([0]).set("cost", torch.tensor([0.25])))
    assert buffer.storage[:]["cost"].tolist() == [2, 0.25]


def test_bad_input_is_refused_and_changes_nothing():
    with pytest.raises(InputError, match="empty"):
        ReplayBuffer(4, sampler=PrioritySampler(4)).sample(2)
    with pytest.raises(InputError, match="need gamma"):
        ReplayStorage(4, n_step=2)
    buffer = filled(episode([0, 0]), sampler=PrioritySampler(100))
    with pytest.raises(NonFiniteError, match="priority is not finite"):
        buffer.update_priority(torch.tensor([0, 1]), torch.tensor([9.0, torch.nan]))
    assert (buffer.sample()["priority_weight"] == 1).all()
    with pytest.raises(InputError, match="differ in the keys"):
        buffer.extend(episode([0]).exclude("observation"))
    assert buffer.extend(episode([0], traj=1)).tolist() == [2]


def test_short_episodes_grow_the_frames_without_a_second_pool_and_within_the_check(monkeypatch):
    collector = stacks(50, 32, frames_per_batch=100, total_frames=4_000)
    storage, held = ReplayStorage(2_000, frames={"pixels": 4}), []
    empty, pool = Allocator.empty, storage._columns._pools["pixels"]
    monkeypatch.setattr(Allocator, "empty", lambda *x: held.append(len(pool.frames)) or empty(*x))
    buffer = ReplayBuffer(storage)
    for workspace in collector:
        held_before, slots = len(held), buffer.extend(workspace)
        assert collector.frames == 100 or not any(held[held_before:])
        assert torch.equal(buffer[slots]["pixels"], workspace[0]["pixels"])
    checked = sizing.step_bytes(
        collector.entries, action_size=1, text_bytes=0, frames={"pixels": 4}
    )
    assert len(pool.frames) > 2_040 and storage.nbytes <= 2_000 * checked


def test_a_replay_that_was_stored_with_whole_images_goes_on_so():
    old, new = ReplayStorage(8), ReplayStorage(8, frames={"observation": 1})
    ReplayBuffer(old).extend(episode([1, 2, 3]))
    new.load_state_dict(old.state_dict())
    ReplayBuffer(new).extend(episode([4], traj=1, start=7))
    assert new[:]["observation"].flatten().tolist() == [0, 1, 2, 7]
