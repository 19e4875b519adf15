"""Windows from replay, against a plain list of episodes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import episode
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage


def filled(moves, capacity, **options):
    """Each step's observation and action are its number in the order of writing, plus one."""
    buffer = ReplayBuffer(ReplayStorage(capacity, gamma=1.0, **options))
    episodes, playing = [], {}
    following = {
        n: next((m for m in range(n + 1, len(moves)) if moves[m][0] == env), -9)
        for n, (env, _) in enumerate(moves)
    }
    for number, (env, ends) in enumerate(moves):
        if env not in playing:
            playing[env] = len(episodes)
            episodes.append([])
        row = episode([1], traj=playing[env], end="terminated" if ends else None, start=number + 1)
        row["next", "observation"] = torch.tensor([[-1.0 if ends else following[number] + 1]])
        row.update(
            {"action": row["observation"], "is_init": torch.tensor([[not episodes[playing[env]]]])}
        )
        buffer.extend(row)
        episodes[playing.pop(env) if ends else playing[env]].append(number + 1)
    return buffer, episodes


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 5).map(lambda x: x == 0)),
        min_size=1,
        max_size=40,
    ),
    st.integers(3, 30),
    st.integers(1, 5),
    st.integers(0, 3),
    st.integers(1, 3),
)
def test_windows_stay_inside_one_episode(moves, capacity, window, burn_in, n_step):
    buffer, episodes = filled(moves, capacity, window=window, burn_in=burn_in, n_step=n_step)
    oldest, length = len(moves) - capacity, window + burn_in
    batch = buffer.sample(60)
    assert batch.shape == (60, length)
    for rows in batch:
        seen, mask = (
            rows["observation"].flatten().int().tolist(),
            rows["collector", "mask"].tolist(),
        )
        (whole,) = (steps for steps in episodes if seen[0] in steps)
        kept = [step for step in whole if step > oldest]
        real = kept[kept.index(seen[0]) :][:length]
        assert seen[: len(real)] == real and len(real) == min(length, len(kept))
        first = 0 if real[0] == whole[0] else burn_in
        assert mask == [first <= time < len(real) for time in range(length)]
        before = [0, *kept][kept.index(real[0]) :]
        assert rows["previous_action"].flatten().tolist()[: len(real)] == before[: len(real)]
        spans = [min(n_step, len(real) - time) for time in range(len(real))]
        assert rows["next", "reward"].flatten().tolist()[: len(real)] == spans
        history = rows["next", "history"]
        assert torch.equal(
            history["after", "observation"][history["row"]], rows["next", "observation"]
        )
        assert (rows["index"] >= 0).tolist() == mask


def test_the_ends_of_an_episode_are_learnt_from_at_least_half_as_often():
    buffer, _ = filled([(0, time == 49) for time in range(50)], 50, window=8, burn_in=4)
    batch = buffer.sample(20_000)
    counts = batch["index"][batch["collector", "mask"]].bincount() / (20_000 * 8 / 50)
    assert counts.min() > 0.5 and counts[20:30].tolist() == pytest.approx([1] * 10, abs=0.06)


def test_a_write_longer_than_the_ring_keeps_its_newest_steps():
    buffer = ReplayBuffer(ReplayStorage(3, window=4))
    for start in (0, 5):
        buffer.extend(episode([0] * 5, start=start, end=None))
    assert buffer.sample(1)["observation"].flatten().tolist() == [7, 8, 9, 9]


def test_a_priority_draws_the_window_around_its_step():
    buffer = ReplayBuffer(ReplayStorage(99, window=3), sampler=PrioritySampler(99, alpha=1))
    buffer.extend(episode([0] * 20))
    buffer.update_priority(
        torch.tensor([[*range(20), -1]]), torch.eye(21)[[7]] + torch.eye(21)[[20]]
    )
    batch = buffer.sample(30)
    assert (batch["index"] == 7).any(1).all() and batch["priority_weight"].shape == (30, 3)
