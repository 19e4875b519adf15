"""A DQN that a user writes, with our loss or with TorchRL's."""

import runpy

import pytest
import torch

from tests.helpers import TINY, newest_checkpoint
from trl_components import load_policy, reports

SCRIPT = """
from torchrl import data, modules as stock, objectives as stock_losses
from trl_components import assembly, objectives, settings

class Mine(settings.Settings):
    target_period: int = 30

def make_policy(cfg, observations, actions):
    return stock.QValueActor(stock.MLP(4, 2, num_cells=cfg.hidden), spec=data.Categorical(2))

@assembly.recipe(Mine, policy=make_policy)
def main(cfg):
    network = make_policy(cfg, *assembly.env_spaces(cfg))
    learner = assembly.build_learner(cfg, LOSS)
    collector = assembly.build_collector(cfg, network, epsilon=0.1)
    replay = assembly.build_replay(cfg, collector)
    with assembly.open_run(cfg) as run:
        run.track(policy=network, collector=collector, learner=learner, replay=replay)
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            run.report()
        run.finish()
"""


@pytest.mark.parametrize(
    "loss",
    ["objectives.DQNLoss(network)", "stock_losses.DQNLoss(network, action_space='categorical')"],
)
def test_it_has_its_name_its_values_and_its_target_period(loss, tmp_path):
    (tmp_path / "my_dqn.py").write_text(SCRIPT.replace("LOSS", loss))
    script = runpy.run_path(str(tmp_path / "my_dqn.py"))
    for steps, is_copy in ((80, True), (90, False)):  # 30 and 40 updates
        folder = tmp_path / str(steps)
        script["main"].run(
            [*TINY.split(), "env.id=CartPole-v1", f"total_steps={steps}", f"run_dir={folder}"]
        )
        state = newest_checkpoint(folder)["parts"]["learner"]["loss"]
        online, target = (x for name, x in state.items() if name.endswith("0.weight"))
        assert torch.equal(online, target) == is_copy

    network = script["make_policy"](type("Settings", (), {"hidden": [16]}), None, None)
    values = load_policy(folder, actor=network).q_values([0.1] * 4)
    assert values == pytest.approx(network[0].module(torch.full((4,), 0.1)).tolist())
    assert [curve.label for curve in reports.compare([folder]).curves] == ["my_dqn"]
