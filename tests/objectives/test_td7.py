"""TD7 beside a plain reference that keeps its three generations as separate copies."""

import ast
import copy
import importlib
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers import box, names_under, reached, transitions
from trl_components import modules
from trl_components.data import PrioritySampler
from trl_components.objectives import TD7Loss
from trl_components.training import Group, Learner


def make():
    spaces = box(3), box(2, 2.0)
    actor = modules.DeterministicActor(*spaces, backbone=modules.EmbeddingBackbone([6, 6]))
    backbone = modules.EmbeddingBackbone([6, 6], activation="elu", actions=2)
    return TD7Loss(actor, modules.CriticEnsemble(*spaces, backbone=backbone), gamma=0.9)


def norm(x):
    return x / x.abs().mean(-1, keepdim=True)


def pi(actor, embedding, s):
    return actor.net.rest(torch.cat([norm(actor.net.first(s)), norm(embedding.f(s))], 1)).tanh()


def q(critics, embedding, s, a):
    z, values = norm(embedding.f(s)), []
    for k in range(2):
        first, layers = critics.net.first[0], critics.net.rest[::2]
        x = norm(torch.cat([s, a], 1) @ first.weight[k] + first.bias[k])
        x = torch.cat([x, embedding.g(torch.cat([z, a], 1)), z], 1)
        for layer in layers:
            x = x @ layer.weight[k] + layer.bias[k]
            x = x if layer is layers[-1] else nn.functional.elu(x)
        values.append(x[:, 0])
    return torch.stack(values)


def test_seven_updates_and_three_copies_follow_the_reference():
    loss = make()
    actor, critics, live = loss.actor_network, loss.qvalue_network, loss.embedding
    group = Group(loss.out_keys, torch.optim.SGD(loss.parameters(), 0.2))
    learner = Learner(loss, {"all": group}, [(loss, 2)])
    old_actor, old_critics, fixed, older = map(copy.deepcopy, (actor, critics, live, live))
    limits, seen, clipped = (0.0, 0.0), [], 0
    for update, batch in enumerate(transitions(7, 16, bound=2.0), start=1):
        s, a, following = batch["observation"], batch["action"] / 2, batch["next"]
        torch.manual_seed(update)
        noise, after = (0.2 * torch.randn(16, 2)).clamp(-0.5, 0.5), following["observation"]
        value = q(
            old_critics, older, after, (pi(old_actor, older, after) + noise).clamp(-1, 1)
        ).amin(0)
        clipped += int((value != value.clamp(*limits)).sum())
        y = following["reward"][:, 0] + 0.9 * ~following["terminated"][:, 0] * value.clamp(*limits)
        seen += y.tolist()
        error = (q(critics, fixed, s, a) - y).abs()
        predicted = live.g(torch.cat([norm(live.f(s)), a], 1))
        expected = {
            "loss_qvalue": torch.where(error < 1, error**2 / 2, error - 0.5).sum(0).mean(),
            "loss_actor": -q(critics, fixed, s, pi(actor, fixed, s)).mean(),
            "loss_embedding": (predicted - norm(live.f(after))).square().mean(),
            "td_error": error.amax(0).clamp(min=1),
        }
        torch.manual_seed(update)
        assert_close(learner.update(batch).select(*expected).to_dict(), expected)
        if update % 2 == 0:
            old_actor, old_critics, older, fixed = map(copy.deepcopy, (actor, critics, fixed, live))
            limits = min(seen), max(seen)
    assert 32 <= clipped < 7 * 16 and not torch.equal(older.f[0].weight, fixed.f[0].weight)


def test_each_term_reaches_only_what_it_trains():
    loss = make()
    out = loss(transitions(16))
    for key, network in (("loss_actor", "actor_network"), ("loss_qvalue", "qvalue_network")):
        assert reached(out[key], loss) == names_under(
            loss, f"{network}.net.first", f"{network}.net.rest"
        )
    assert reached(out["loss_embedding"], loss) == names_under(loss, "embedding")


def test_the_largest_priority_can_be_forgotten():
    sampler = PrioritySampler(4, alpha=0.5)
    for priority in (100.0, 4.0):
        sampler.update_priority(torch.tensor([0]), torch.tensor([priority]))
    sampler.extend(torch.tensor([1]))
    sampler.update_priority(torch.tensor([1]), torch.tensor([9.0]))
    sampler.reset_largest()
    sampler.extend(torch.tensor([2]))
    assert sampler.state_dict()["masses"].tolist() == [2, 3, 3]


@pytest.mark.parametrize("part", [TD7Loss, modules.EmbeddingBackbone])
def test_td7_is_written_in_public_names(part):
    source = inspect.getsource(inspect.getmodule(part))
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trl_components."):
            assert node.module.count(".") == 1
            assert {x.name for x in node.names} <= set(importlib.import_module(node.module).__all__)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr[1] != "_":
            assert f"def {node.attr}(" in source
