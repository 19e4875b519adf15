import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.helpers import box, transitions
from trl_components import assembly, modules
from trl_components.collectors import GymCollector
from trl_components.objectives import CriticValues, LikelihoodLoss, TD3Loss, VAMLLoss
from trl_components.settings import VAMLSettings
from trl_components.settings.loading import load_settings
from trl_components.training import Group, Learner, ModelFitter


def fitter(loss, lr=0.01, compile=False, **options):
    group = Group("loss_model", torch.optim.Adam(loss.parameters(), lr))
    return ModelFitter(Learner(loss, {"model": group}, compile=compile), **options)


def model(**options):
    return modules.DynamicsModel(box(3, 8), box(1, 2), hidden=[32], **options)


def test_every_training_row_counts_once_and_the_holdout_is_stable():
    seen = []

    class Watched(LikelihoodLoss):
        def forward(self, batch):
            seen.extend(batch["next", "reward"][batch["row_weight"] > 0].flatten().tolist())
            return super().forward(batch)

    rows = transitions(23, actions=1).set(("next", "reward"), torch.arange(23.0)[:, None])
    for count in (12, 23):
        seen.clear()
        fitter(Watched(model()), batch_size=8, max_epochs=1).fit(rows[:count])
        assert sorted(seen) == [row for row in range(count) if row % 5]


def test_a_fit_that_only_gets_worse_stops_early_and_restores_the_best_weights():
    network = model(members=3, head="deterministic")
    before = [parameter.clone() for parameter in network.parameters()]
    network.net[-1].bias.data[1] += 30
    result = fitter(LikelihoodLoss(network), lr=1e3, patience=3, elites=2).fit(
        transitions(50, actions=1)
    )
    assert result["model_epochs"] == 3 and network.elites == [0, 2]
    assert torch.equal(network.net[0].weight, before[0])


def test_a_gain_of_one_percent_leaves_out_the_likelihoods_constant():
    constant = 4 * 0.9189385
    plain = LikelihoodLoss(model(head="deterministic"))
    assert plain.one_percent_of(torch.tensor(constant + 2)).item() == pytest.approx(0.02)
    assert LikelihoodLoss(model()).one_percent_of(torch.tensor(-99.0)).item() == pytest.approx(0.02)


def test_the_mixture_head_recovers_two_peaks():
    rows = transitions(1000, actions=1)
    peaks = torch.where(torch.rand(1000, 1) < 0.3, -2.0, 2.0)
    rows["next", "observation"] = rows["observation"] + peaks + 0.1 * torch.randn(1000, 3)
    network = model(head="mixture", components=4)
    fitter(LikelihoodLoss(network), lr=0.03, max_epochs=40).fit(rows)
    change = (network(rows.exclude("next"))["next", "observation"] - rows["observation"])[:, 0]
    assert ((change.abs() - 2).abs() < 0.5).float().mean() > 0.95
    assert (change < 0).float().mean().item() == pytest.approx(0.3, abs=0.06)


def against_td3(**options):
    torch.manual_seed(0)
    rows = GymCollector("Pendulum-v1", frames_per_batch=600, seed=0).collect()[0]
    spaces = box(3, 8), box(1, 2)
    td3 = TD3Loss(
        modules.DeterministicActor(*spaces, hidden=[16]),
        modules.CriticEnsemble(*spaces, hidden=[16]),
    )
    values, calls = CriticValues(td3), []
    values.register_forward_hook(lambda *_: calls.append(1))
    loss = VAMLLoss(model(), values, reward_weight=0)
    fitter(loss, batch_size=128, **options).fit(rows)
    assert len(calls) == 1  # Value gradients are computed once for a fit.
    return rows, loss.model(rows.exclude("next"))["next"], values


def test_a_model_learns_what_a_td3_critic_values():
    rows, predicted, values = against_td3(max_epochs=50)
    now, after, guess = (
        values(x.select("observation"))["state_value"] for x in (rows, rows["next"], predicted)
    )
    assert (guess - after).square().mean() < 0.05 * (now - after).square().mean()


def test_compiled_fitting_agrees_with_eager():
    eager, compiled = (against_td3(max_epochs=2, compile=mode)[1] for mode in (False, True))
    assert_close(compiled["observation"], eager["observation"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("head", ["mixture", "gaussian", "deterministic"])
def test_no_model_update_reads_from_the_device(head):
    value = modules.CriticEnsemble(box(3), box(1)).to("meta")
    loss = VAMLLoss(model(head=head, learn_termination=True).to("meta"), value, mode="weighted_nll")
    rows = transitions(8, actions=1).set(("next", "action"), torch.zeros(8, 1))
    assert fitter(loss).learner.update(rows)["loss_model"].is_meta


def test_each_row_is_predicted_by_one_elite():
    network = model(members=4, head="deterministic")
    for parameter in network.parameters():
        parameter.data.zero_()
    network.net[-1].bias.data[:] = torch.arange(4.0).view(4, 1, 1)
    network.elites = [1, 3]
    out = network(
        TensorDict(observation=torch.ones(7, 3, 3), action=torch.zeros(7, 3, 1), batch_size=[7, 3])
    )
    assert set(out["next", "reward"].flatten().tolist()) == {1, 3}
    assert torch.equal(out["next", "observation"], 1 + out["next", "reward"].expand(7, 3, 3))


@pytest.mark.parametrize(
    ("given", "weight"),
    [
        ({}, 0.01),
        ({"model.loss": "likelihood"}, 1),
        ({"preset": "hopper_fast", "model.loss": "likelihood"}, 1),
        ({"normalize_rewards": "none"}, 1),
        ({"model.reward_weight": 3}, 3),
    ],
)
def test_the_reward_s_term_shrinks_only_beside_normalised_value_gradients(given, weight):
    cfg = load_settings(VAMLSettings, {"env.id": "Pendulum-v1", "device": "cpu", **given})
    spaces = assembly.env_spaces(cfg)
    loss = TD3Loss(modules.DeterministicActor(*spaces), modules.CriticEnsemble(*spaces))
    fitters = assembly.build_fitters(cfg, modules.DynamicsModel(*spaces, members=5), loss)
    assert [fitter.learner.loss.reward_weight for fitter in fitters] == [weight, weight]
