"""Rows keep their meaning when buffers are mixed, or a loss has another gamma."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.helpers import episode
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage, mixed_batches
from trl_components.errors import InputError
from trl_components.objectives import BootstrapLoss
from trl_components.training import Group, Learner


def buffer(rewards, n_step=1, gamma=0.5, **options):
    replay = ReplayBuffer(ReplayStorage(9, n_step=n_step, gamma=gamma), batch_size=8, **options)
    replay.extend(episode(rewards))
    return replay


def targets(batch, gamma=0.5):
    """With a value of 16 everywhere."""
    reward, discount = BootstrapLoss(gamma).reward_and_discount(batch)
    return reward + 16 * discount


@pytest.mark.parametrize("swapped", [False, True])
def test_each_row_keeps_its_span(swapped):
    buffers = [buffer([4.0] * 3, n_step=3), buffer([1.0] * 3)]
    first, second = reversed(buffers) if swapped else buffers
    batches = torch.stack(list(mixed_batches(first, second, 30, real_share=0.5)))
    long, short = reversed(batches.split(4, 1)) if swapped else batches.split(4, 1)
    assert set(targets(long).flatten().tolist()) == {7 + 2, 6 + 4, 4 + 8}
    assert (targets(short) == 1 + 8).all()


def test_each_row_keeps_its_sampler_and_priorities_go_to_the_right_buffer():
    real, other = (buffer([0.0] * 3, sampler=PrioritySampler(9, alpha=1)) for _ in range(2))
    other.update_priority(torch.arange(3), torch.tensor([0, 0, 1.0]))
    batches = mixed_batches(real, other, 2, real_share=0.75)
    batch = next(batches)
    assert set(batch["index"][:6].tolist()) == {0, 1, 2} and (batch["index"][6:] == -1).all()
    assert batch["imagined_index"].tolist() == [-1] * 6 + [2, 2]
    real.update_priority(batch["index"], (batch["index"] == 1) + 99.0 * (batch["index"] < 0))
    assert next(batches)["observation"].flatten().tolist() == [1] * 6 + [2, 2]
    with pytest.raises(InputError, match="bypass"):
        next(mixed_batches(real, other, 1, real_share=0.5, newest=2))


def test_prioritised_rows_weigh_as_much_as_the_uniform_ones_beside_them():
    real = buffer([0.0] * 3, sampler=PrioritySampler(9, alpha=1, unit_weight="largest"))
    real.update_priority(torch.arange(3), torch.tensor([1, 1, 2.0]))
    batch = next(mixed_batches(real, buffer([0.0]), 1, real_share=0.5))
    assert batch["priority_weight"].tolist() == pytest.approx(
        [4 / 3, 4 / 3, 2 / 3, 2 / 3, 1, 1, 1, 1]
    )


def test_a_loss_uses_its_own_gamma_inside_n_step_returns():
    batch = buffer([4.0, 4.0, 4.0], n_step=3, gamma=0.99).storage[:]
    assert_close(targets(batch), torch.tensor([7.0 + 2, 6 + 4, 4 + 8]))
    batch["next", "reward"] *= 10  # A factor and a bonus would need other sums.
    with pytest.raises(InputError, match="same change"):
        targets(batch)
    batch["collector", "step_rewards"] *= 10
    assert_close(targets(batch), torch.tensor([70.0 + 2, 60 + 4, 40 + 8]))
    batch["next", "reward"] += 100  # With the same gamma, any change is kept.
    assert torch.equal(
        BootstrapLoss(0.99).reward_and_discount(batch)[0], batch["next", "reward"][:, 0]
    )


class Halving(BootstrapLoss):
    def __init__(self):
        super().__init__(0.5)
        self.value = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        halved = batch.copy().set(("next", "reward"), batch["next", "reward"] / 2)
        return TensorDict(loss=(self.value - self.reward_and_discount(halved)[0]).square().mean())


@pytest.mark.slow
def test_a_compiled_update_reports_a_changed_reward_once_the_gammas_part():
    loss, batch = Halving(), buffer([4.0] * 3, n_step=3).storage[:]
    learner = Learner(
        loss, {"all": Group("loss", torch.optim.Adam(loss.parameters()))}, compile=True
    )
    learner.update(batch)
    assert learner.metrics()["loss"] == pytest.approx((3.5**2 + 3**2 + 2**2) / 3)
    loss.gamma = 0.9
    with pytest.raises(InputError, match="same change"):
        learner.update(batch)
        learner.metrics()
