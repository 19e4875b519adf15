import io

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from trl_components.errors import InputError
from trl_components.modules import PackNet
from trl_components.training import Group, Learner


def network():
    layers = nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 9), nn.LayerNorm(9)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(9, 1))


def test_a_task_is_bit_identical_after_later_tasks_on_one_adamw_and_after_loading():
    net, x = network(), torch.randn(32, 1, 3, 3)
    optimizer = torch.optim.AdamW(net.parameters(), 0.02, weight_decay=0.1)
    packnet, outputs = PackNet(net, tasks=3), []
    for target in torch.randn(3, 32, 1):
        packnet.start_task()
        for next_phase in (packnet.prune, packnet.finish_task):
            for _ in range(40):
                optimizer.zero_grad()
                (net.train()(x) - target).square().mean().backward()
                optimizer.step()
            before = net.eval()(x)
            next_phase()
        assert (before - target).square().mean() < 0.6 * target.var()
        outputs.append(before)
    file, loaded = io.BytesIO(), PackNet(network(), tasks=3)
    torch.save(packnet.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for task, expected in enumerate(outputs):
        assert torch.equal(packnet.policy(task).eval()(x), expected)
        assert torch.equal(loaded.policy(task).eval()(x), expected)
    assert packnet.packed()["owners"]["3.weight"].flatten().bincount().tolist() == [48, 48, 48]
    with pytest.raises(InputError, match="full after 3 tasks"):
        packnet.start_task()
    with pytest.raises(InputError, match="no task 3"):
        packnet.policy(3)


def test_pruning_keeps_the_largest_free_weights():
    net = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 1))
    raw = net[0].weight
    packnet = PackNet(net, share=0.5)
    for values, expected in (
        ([1.0, -4, 3, 2], [0, -4, 3, 0]),
        ([0.1, 9, 9, -0.2], [0, -4, 3, -0.2]),
    ):
        packnet.start_task()
        raw.data[0] = torch.tensor(values)
        packnet.prune()
        assert net[0].weight[0].tolist() == pytest.approx(expected)
        packnet.finish_task()
    assert packnet.policy(0)[0].weight[0].tolist() == [0, -4, 3, 0]
    with pytest.raises(InputError, match="The order is"):
        packnet.prune()


class Regression(nn.Sequential):
    def forward(self, batch):
        return TensorDict(loss=(super().forward(batch["x"]) - batch["y"]).square().mean())


def test_a_compiled_learner_follows_pruning_as_an_eager_one_does():
    def outputs(compile):
        torch.manual_seed(0)
        net, x = Regression(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(16, 3)
        group = Group("loss", torch.optim.SGD(net.parameters(), 0.1))
        packnet = PackNet(net, tasks=2)
        learner, losses = Learner(net, {"all": group}, compile=compile), []
        batches = [TensorDict(x=x, y=y) for y in torch.randn(2, 16, 1)]
        for batch in batches:
            packnet.start_task()
            for next_phase in (packnet.prune, packnet.finish_task):
                losses += [learner.update(batch)["loss"] for _ in range(5)]
                next_phase()
        assert learner.compiled == compile
        return losses + [packnet.policy(k)(batches[k])["loss"] for k in range(2)]

    torch.testing.assert_close(outputs(True), outputs(False))


def test_a_frozen_layer_stays_whole_for_every_task():
    network = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    pretrained = network[0].requires_grad_(False).weight.clone()
    packnet = PackNet(network, tasks=2)
    for _ in range(2):
        for phase in (packnet.start_task, packnet.prune, packnet.finish_task):
            phase()
    assert all(torch.equal(packnet.policy(task)[0].weight, pretrained) for task in (0, 1))
    assert (packnet.policy(0)[1].weight == 0).sum() == 8
