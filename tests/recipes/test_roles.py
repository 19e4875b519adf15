"""Losses whose children have names of their own, under every tool that reads their roles."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import TINY, box, metrics, newest_checkpoint, transitions
from tests.training.test_groups import DDPG, learner_of
from trl_components import assembly, load_policy, modules, objectives, settings, training
from trl_components.data import PrioritySampler, ReplayBuffer
from trl_components.errors import InputError
from trl_components.settings.loading import load_settings
from trl_components.training import Part, Roles, Target, roles_of

MANUAL = {}
exec("import torch\nfrom torch import Tensor, nn\nfrom trl_components import modules", MANUAL)
MANUAL["objectives"] = objectives
PAGE = (Path(__file__).parents[2] / "docs/composing.md").read_text()
for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
    if re.search("class (DDPG|ThreeNetwork)Loss", block):
        exec(block, MANUAL)
LOSSES = pytest.mark.parametrize("name", ["DDPGLoss", "ThreeNetworkLoss"])


def make_policy(cfg, observations, actions):
    encoder = assembly.build_encoder(cfg, observations)
    return modules.DeterministicActor(encoder, actions, hidden=cfg.hidden)


def make_loss(name, cfg, actor):
    encoder = assembly.build_encoder(cfg, actor.encoder.observation_space)
    critics = modules.CriticEnsemble(encoder, actor.action_space, hidden=cfg.hidden)
    return MANUAL[name](actor, critics, cfg.gamma)


def trained(name, folder, more=""):
    made = []

    @assembly.recipe(settings.TD3Settings)
    def main(cfg):
        actor = make_policy(cfg, *assembly.env_spaces(cfg))
        made.append(make_loss(name, cfg, actor))
        learner = assembly.build_learner(cfg, made[0])
        collector = assembly.build_collector(cfg, actor)
        replay = assembly.build_replay(cfg, collector)
        with assembly.open_run(cfg) as run:
            run.track(policy=actor, collector=collector, learner=learner, replay=replay)
            while run.active:
                replay.extend(collector.collect(run.frames_due))
                learner.train(replay, run.updates_due)
                run.report()
            run.finish()

    main.run(f"{TINY} total_steps=60 {more} run_dir={folder}")
    return made[0]


@LOSSES
def test_a_run_fits_its_normalisers_gives_its_values_and_starts_another(name, tmp_path):
    loss = trained(name, tmp_path / "a", "normalize=true")
    roles, state = roles_of(loss), torch.tensor([[0.6, 0.8, 1.0]])
    assert [x.encoder.normalizer.moments[0].count for x in (roles.actor, roles.critics)] == [60, 60]
    values = roles.critics.values({"observation": state}, torch.tensor([[0.5]]), 2)[:, 0]
    assert load_policy(tmp_path / "a").q_values(state[0], [0.5]) == pytest.approx(values.tolist())
    with pytest.warns(match="untrained"):
        more = f"normalize=true init_from={tmp_path / 'a'} total_steps=10 seed=1"
        later = roles_of(trained(name, tmp_path / "b", more))
    for part, taken in zip(roles.parts.values(), later.parts.values(), strict=True):
        assert_close(taken.parameters, part.parameters, rtol=0, atol=0)
    assert all(torch.equal(*pair) for pair in training.targets.pairs_of(later.targets))


@LOSSES
def test_the_actor_imitates_logged_data_and_the_wrapped_run_starts_another(name, tmp_path):
    rows = np.random.default_rng(0).uniform(-1, 1, (41, 3))
    steps = {"observations": rows[:-1], "next_observations": rows[1:], "rewards": np.ones(40)}
    np.savez(tmp_path / "steps.npz", **steps, actions=np.full((40, 1), 1.5), terminals=np.zeros(40))
    more = f"data.source={tmp_path / 'steps.npz'} data.updates=100 total_steps=0 bc_weight=100"
    more += " env.id=Pendulum-v1"
    loss = trained(name, tmp_path / "a", f"{more} lr=0.03")
    assert metrics(tmp_path / "a")[-1]["imitation"] < 0.01
    assert load_policy(tmp_path / "a").act(rows[0]) == pytest.approx([1.5], abs=0.2)
    with pytest.warns(match="untrained"):
        later = trained(name, tmp_path / "b", f"init_from={tmp_path / 'a'} total_steps=10")
    assert_close(*(roles_of(x).parts["critic"].parameters for x in (loss, later)))


@LOSSES
@pytest.mark.parametrize("method", ["ewc", "packnet"])
def test_a_task_sequence_resets_all_but_the_actor(name, method, tmp_path):
    moved = []

    @assembly.recipe(settings.ContinualSettings)
    def main(cfg):
        sequence = assembly.TaskSequence(cfg, make_policy, lambda *x: make_loss(name, *x))
        weights = {name: x.parameters for name, x in roles_of(sequence.loss).parts.items()}
        with assembly.open_run(cfg, stages=2) as run:
            for task in range(2):
                before, parts = copy.deepcopy(weights), sequence.start(task)
                moved.append(
                    {k for k, x in weights.items() if not torch.equal(x[-1], before[k][-1])}
                )
                run.track(stage=task, **parts)
                while run.active:
                    parts["replay"].extend(parts["collector"].collect(run.frames_due))
                    parts["learner"].train(parts["replay"], run.updates_due)
                    run.report()
                sequence.consolidate(parts["replay"], None, run.steps)
                sequence.finish_task()
            run.finish(**sequence.results())
        moved.append(weights.keys() - {"actor"})

    more = f"method={method} algorithm=td3 tasks=[{{name:a}},{{name:b}}] total_steps=60"
    summary = main.run(f"{TINY} {more} run_dir={tmp_path}")
    assert moved[0] == set() and moved[1] == moved[2]
    if method == "packnet":
        assert summary["forgetting"] == 0
    else:
        assert newest_checkpoint(tmp_path)["parts"]["learner"]["latest"]["loss_anchor"] > 0


class Declared(nn.Module):
    """Two parts that share `trunk`, and a target that is a plain copy."""

    def __init__(self, **changes):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.slow, self.changes = copy.deepcopy(self.trunk), changes

    def roles(self):
        parts = {"one": Part("loss_a", self.trunk), "two": Part("loss_b", self, period=2)}
        usual = {"parts": parts, "targets": [Target(self.trunk, self.slow)]}
        return Roles(self, **usual | self.changes)

    def forward(self, batch):
        total = self.trunk.weight.sum()
        return TensorDict(loss_a=total, loss_b=self.head.weight.sum() - 9 * total)


class Periodic(settings.Settings):
    target_period: int = 3


@pytest.mark.parametrize(
    ("kind", "given", "lags"),
    [(settings.SACSettings, {"tau": 0.5}, [0.05, 0.075, 0.0875]), (Periodic, {}, [0.1, 0.2, 0])],
)
def test_declared_parts_periods_and_targets_are_followed(kind, given, lags):
    loss = Declared()
    start, found = copy.deepcopy(loss), []
    learner = learner_of(loss, assembly.recipe(kind)(lambda cfg: None).settings, lr=0.1, **given)
    for _ in range(3):
        learner.update(transitions(2))
        found.append((loss.slow.weight - loss.trunk.weight)[0, 0].item())
    assert found == pytest.approx(lags, abs=1e-6)
    assert_close(loss.trunk.weight, start.trunk.weight - 0.3)
    assert_close(loss.head.weight, start.head.weight - 0.1)


def test_a_parameter_that_the_roles_leave_out_is_refused():
    loss = Declared()
    loss.changes["parts"] = {"one": Part("loss_a", loss.trunk)}
    with pytest.raises(InputError, match="No part in the loss's roles has head.weight"):
        learner_of(loss)


def test_a_wrapper_adds_its_losses_to_the_parts_that_they_reach():
    main = MANUAL["ThreeNetworkLoss"](
        modules.DeterministicActor(box(3), box(2)), modules.CriticEnsemble(box(3), box(2)), 0.9
    )
    roles = objectives.ImitationLoss(objectives.FinetuneLoss(main)).roles()
    keys = {name: part.loss_keys for name, part in roles.parts.items()}
    assert keys == {"critic": ["loss_q"], "value": ["loss_v"], "actor": ["loss_pi", "loss_anchor"]}
    assert (roles.loss, roles.actor, len(roles.targets)) == (main, main.pi, 1)


def test_a_round_needs_a_td_error_only_for_priorities():
    learner = learner_of(Declared())
    plain, ranked = (ReplayBuffer(9, batch_size=2, sampler=x) for x in (None, PrioritySampler(9)))
    for replay in (plain, ranked):
        replay.extend(transitions(4))
    learner.train(plain, 3)
    assert learner.updates == 3
    with pytest.raises(InputError, match="has priorities, and the loss writes no td_error"):
        learner.train(ranked, 1)


def test_a_layer_that_a_target_shares_with_its_network_still_trains():
    loss = Declared()
    loss.both = nn.Sequential(loss.trunk, loss.head)
    loss.slow = copy.deepcopy(loss.both, {id(loss.trunk): loss.trunk})
    loss.changes["targets"], start = [Target(loss.both, loss.slow)], loss.trunk.weight.clone()
    learner_of(loss, lr=0.1).update(transitions(2))
    assert_close(loss.trunk.weight, start - 0.1)


class Costly(objectives.BootstrapLoss):
    """A wrapper with a network and a target of its own."""

    def __init__(self, main):
        super().__init__()
        self.inner, self.cost = main, nn.Linear(3, 1)
        self.add_target("cost")

    def roles(self):
        return roles_of(self.inner).adding(["loss_cost"], self.cost)

    def forward(self, batch):
        return self.inner(batch).set("loss_cost", self.cost.bias.sum())


def test_a_wrappers_own_network_has_its_target_moved_and_is_taken_by_init_from(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(MANUAL, "Costly", lambda *x: Costly(MANUAL["DDPGLoss"](*x)))
    loss = trained("Costly", tmp_path / "a", "tau=1 target_delay=1")
    assert_close(loss.target_cost_params["bias"], loss.cost.bias.detach(), rtol=0, atol=0)
    with pytest.warns(match="untrained"):
        later = trained(
            "Costly", tmp_path / "b", f"init_from={tmp_path / 'a'} total_steps=10 seed=1"
        )
    assert torch.equal(later.cost.bias, loss.cost.bias)


def test_a_dqn_with_a_plain_copy_is_one_part_and_a_reset_reaches_the_copy():
    class DQN(objectives.BootstrapLoss):
        reward_scale = 10.0

        def roles(self):
            return Roles(self, actor=self.net, targets=[Target(self.net, self.slow)])

    loss = DQN()
    loss.net, loss.slow = nn.Linear(3, 2), nn.Linear(3, 2)
    (part,) = loss.roles().parts.values()
    assert set(part.parameters) == set(loss.net.parameters()) and loss.roles().reward_scale == 10
    loss.reset_parameters_recursive()
    assert torch.equal(loss.net.weight, loss.slow.weight)


def test_an_updater_that_would_reset_the_targets_at_each_call_is_refused():
    loss = DDPG()
    with pytest.raises(InputError, match="roles.. is called often"):
        Roles(loss, updater=SoftUpdate(loss, tau=0.1))


def test_a_new_task_keeps_frozen_layers_and_starts_an_updaters_targets_as_copies():
    class Own(DDPG):
        def roles(self):
            return Roles(self, actor=self.pi, critics=self.q, updater=self)

    def own(cfg, actor):
        (loss := Own()).pi = actor
        loss.q.net[0].requires_grad_(False)
        return loss

    given = {"algorithm": "td3", "hidden": [4], "compile": False, "replay.capacity": 9}
    sequence = assembly.TaskSequence(
        load_settings(settings.ContinualSettings, given), make_policy, own
    )
    sequence.start(0)
    before = copy.deepcopy(critics := sequence.loss.q)
    sequence.start(1)
    assert torch.equal(critics.net[0].weight, before.net[0].weight)
    assert not torch.equal(critics.net[2].weight, before.net[2].weight)
    assert torch.equal(critics.net[2].weight, sequence.loss.target_q_params["net", "2", "weight"])
