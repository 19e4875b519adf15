"""DrQ-v2's loss and the augmentation, against values worked by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.helpers import box, names_under, reached
from trl_components import modules, objectives


def linear(keys, out, *weights):
    class Linear(torch.nn.Linear):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, -1))

    layer = Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights])
    return TensorDictModule(layer, keys, [out])


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.25 * 1.9), (True, 1.0)])
def test_the_loss_by_hand(terminated, target, monkeypatch):
    actor = linear(["observation"], "action", 9.0)
    keys = ["observation", "action"], "state_action_value"
    critics = [linear(*keys, 2.0, 1.0), linear(*keys, 1.0, 3.0)]
    loss = objectives.DrQV2Loss(
        actor, critics, action_spec=box(1, 2.0), gamma=0.5, policy_noise=0.5
    )
    actor.module.weight.data.fill_(2.0)  # There is no target actor to keep the 9.
    critics[0].module.weight.data[0, 0] = 4.0  # Its target keeps the 2.
    # The noise is 0.5, cut to 0.3, of a half range of 2.
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    following = {"observation": [[0.325]], "reward": [[1.0]], "terminated": [[terminated]]}
    root = {"observation": [[1.0]], "action": [[-1.0]], "steps_to_next_obs": [2]}
    out = loss(TensorDict({**root, "next": following}, [1]))
    # a' = 0.65 + 0.6, so the targets give 1.9 and 4.075. The critics give 3 and -2.
    assert out["loss_qvalue"].item() == pytest.approx((3 - target) ** 2 + (2 + target) ** 2)
    # a = 2.6 is cut to 2, where the critics give 6 and 7, and the lower has the slope 1.
    assert out["loss_actor"].item() == pytest.approx(-6)
    assert torch.autograd.grad(out["loss_actor"], actor.module.weight)[0].item() == -1


def pixel_batch(rows, *shape):
    now, after = torch.randint(256, (2, rows, *shape), dtype=torch.uint8)
    ends = torch.zeros(rows, 1, dtype=torch.bool)
    following = {"pixels": after, "reward": torch.rand(rows, 1), "terminated": ends}
    return TensorDict({"pixels": now, "action": torch.rand(rows, 1), "next": following}, [rows])


def test_the_trunk_runs_twice_has_no_target_and_learns_from_the_critics_alone():
    space = spaces.Box(0, 255, (2, 20, 20, 3), np.uint8)
    encoder = modules.ObservationEncoder(space, trunk="drqv2", neck=4)
    critics = modules.CriticEnsemble(encoder.sibling(), box(1), hidden=[8])
    loss = objectives.DrQV2Loss(modules.DeterministicActor(encoder, box(1), hidden=[8]), critics)
    batch, passes, trunk = pixel_batch(6, *space.shape), [], encoder.images[0].convs
    with trunk.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0])):
        out = loss(batch)
    assert len(passes) == 2 and (passes[0].min(), passes[0].max()) == (-0.5, 0.5)
    assert reached(out["loss_qvalue"], critics) == names_under(critics, "")
    actors = names_under(loss, "actor_network.encoder.necks", "actor_network.net")
    assert reached(out["loss_actor"], loss) == actors

    neck = critics.encoder.necks["0"][0].bias
    old = neck.clone()
    neck.data += 1
    trunk[0].bias.data += 1
    with loss.using_target("qvalue_network"):
        assert torch.equal(critics.encoder.necks["0"][0].bias, old) and (trunk[0].bias > 0.5).all()


class Shows(torch.nn.Module):
    def forward(self, batch):
        batch["td_error"] = torch.ones(batch.shape)
        return batch


def augmented(batch, shift, **options):
    layout = modules.ImageEncoder(spaces.Box(0, 255, (2, 9, 9, 3), np.uint8)).layout
    return objectives.AugmentedLoss(Shows(), {"pixels": (layout, shift)}, **options)(batch)


def test_each_stack_is_a_crop_of_itself_padded_with_its_edge():
    batch, offsets = pixel_batch(100, 2, 9, 9, 3), []
    seen = augmented(batch, 1)
    for key in ("pixels", ("next", "pixels")):
        padded = np.pad(batch[key], [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], "edge")
        crops = [padded[:, :, y : y + 9, x : x + 9] for y in range(3) for x in range(3)]
        is_crop = (np.array(crops) == seen[key].numpy()).all((2, 3, 4, 5))
        assert (is_crop.sum(0) == 1).all() and is_crop.any(1).all()
        offsets.append(is_crop.argmax(0))
    assert (offsets[0] == offsets[1]).mean() < 0.3 and batch["td_error"].all()


def test_intensity_is_one_factor_for_each_stack_within_two_deviations():
    batch = pixel_batch(500, 2, 9, 9, 3)
    batch["pixels"].fill_(100)
    seen = augmented(batch, 0, intensity=0.05)["pixels"].flatten(1)
    assert (seen == seen[:, :1]).all() and seen.std() == pytest.approx(4.8, abs=0.4)
    assert (seen.min(), seen.max()) == pytest.approx((90, 110))


def test_orthogonal_weights_leave_a_frozen_layer_alone():
    critics = modules.CriticEnsemble(box(3), box(1), hidden=[8, 8])
    frozen = critics.net[0].requires_grad_(False).weight.clone()
    modules.draw_orthogonal(critics)
    weight = critics.net[2].weight
    torch.testing.assert_close(weight @ weight.mT, torch.eye(8).expand(2, 8, 8))
    assert torch.equal(critics.net[0].weight, frozen) and not critics.net[2].bias.any()
