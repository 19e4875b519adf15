"""A researcher's own script gets all that our recipes get."""

import ast
import importlib
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from tests import helpers
from tests.helpers import TINY, assert_same_run, in_new_process, newest_checkpoint, refusal, summary
from tests.toys import Mimic
from trl_components import cli, load_policy, modules
from trl_components.errors import InputError

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "examples/own_method.py").read_text()
MIMIC = (
    "env.id=tests.toys:Mimic-v0 hidden=[32] batch_size=64 lr=0.005 alpha.init=0.05 warmup_steps=50"
)


def script(folder, source=EXAMPLE, *edits):
    """Save a recipe, with each (old, new) of `edits` made, and load it."""
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (folder / "mine.py").write_text(source)
    return runpy.run_path(str(folder / "mine.py"))


def tiny(folder, settings=""):
    return [*TINY.split(), *settings.split(), f"run_dir={folder}"]


def test_the_example_learns_compiled_and_every_tool_takes_its_run(tmp_path, capsys):
    mine, run = script(tmp_path), tmp_path / "run"
    settings = [*MIMIC.split(), "quantiles=8", "eval.episodes=30", "compile=true"]
    whole = mine["main"].run([*settings, "total_steps=500", f"run_dir={tmp_path / 'whole'}"])
    assert whole["compiled"] and whole["eval_return"] > -0.15

    mine["main"].run([*settings, "total_steps=200", f"run_dir={run}"])
    in_new_process("resume", run, "total_steps=500")
    assert_same_run(run, tmp_path / "whole")

    capsys.readouterr()
    cli.main(["eval", str(run)])
    assert f"Return {whole['eval_return']:.2f}" in capsys.readouterr().out

    with pytest.raises(InputError, match="pass it as actor="):
        load_policy(run)
    spaces = Mimic.observation_space, Mimic.action_space
    slots = {"backbone": mine["gated"]([32])}
    critics = modules.CriticEnsemble(*spaces, head=mine["Pinball"](8), **slots)
    policy = load_policy(
        run, actor=modules.SquashedGaussianActor(*spaces, **slots), critics=critics
    )
    assert policy.act([0.5]) == pytest.approx(0.5, abs=0.2)
    assert policy.q_values([0.5], [-0.5]) == pytest.approx([-1, -1], abs=0.25)

    cli.main(["export", str(run)])
    exported = torch.export.load(run / "policy.pt2").module()
    assert exported(torch.full((3, 1), 0.5))[0].item() == pytest.approx(policy.act([0.5]), abs=1e-6)

    with pytest.warns(match="untrained"):
        start = [f"init_from={run}", "total_steps=10", f"run_dir={tmp_path / 'next'}"]
        assert mine["main"].run([*settings, *start])["eval_return"] == whole["eval_return"]


def test_the_folder_keeps_the_script_and_its_commit_and_outlives_it(tmp_path, capsys):
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    result = script(tmp_path)["main"].run(tiny(tmp_path / "run"))
    origin = json.loads((tmp_path / "run/source/origin.json").read_text())
    assert origin["path"] == str(tmp_path / "mine.py")
    assert (
        origin["git_commit"]
        == subprocess.check_output([*git, "rev-parse", "HEAD"]).decode().strip()
    )
    assert (tmp_path / "run/source/mine.py").read_text() == EXAMPLE

    script(tmp_path, EXAMPLE, ("nn.GLU()", "nn.GLU(), nn.Tanh()"))
    with pytest.warns(match="has changed since the run"):
        cli.main(["eval", str(tmp_path / "run")])
    assert capsys.readouterr().out.count(f"Return {result['eval_return']:.2f} (") == 1
    (tmp_path / "mine.py").unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    cli.main(["resume", str(moved), "total_steps=120"])
    assert summary(moved)["updates"] == 70
    assert json.loads((moved / "source/origin.json").read_text()) == origin


def test_a_script_without_a_main_guard_does_not_train_when_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", *tiny(tmp_path / "run")])
    script(tmp_path, EXAMPLE, ('if __name__ == "__main__":', "if True:"))
    before = (tmp_path / "run/summary.json").read_text()
    cli.main(["export", str(tmp_path / "run")])
    assert (tmp_path / "run/summary.json").read_text() == before


def test_a_swapped_activation_is_noticed_when_the_weights_fit(tmp_path):
    edit = ("    critics = ", "    actor.net[1] = __import__('torch').nn.SiLU()\n    critics = ")
    script(tmp_path, (ROOT / "recipes/sac.py").read_text(), edit)["main"](tiny(tmp_path / "run"))
    actor = modules.SquashedGaussianActor(helpers.box(3), helpers.box(1, 2), hidden=[16])
    with pytest.raises(InputError, match="net.1 is SiLU there, and ReLU here"):
        load_policy(tmp_path / "run", actor=actor)
    actor.net[1] = nn.SiLU()
    assert load_policy(tmp_path / "run", actor=actor).act([1, 0, 0]).shape == (1,)


def test_a_package_registers_its_recipe(tmp_path, monkeypatch, capsys):
    (package := tmp_path / "their_lab").mkdir()
    (package / "__init__.py").write_text("")
    (package / "method.py").write_text(f"from . import __name__ as _\n{EXAMPLE}")
    (info := tmp_path / "their_lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: their-lab\nVersion: 1")
    (info / "entry_points.txt").write_text(
        "[trl_components.recipes]\npinball = their_lab.method:main"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cli.main(["--help"])
    assert "pinball" in capsys.readouterr().out
    cli.main(["pinball", *tiny(tmp_path / "run", "quantiles=3")])
    cli.main(["resume", str(tmp_path / "run"), "total_steps=110"])
    assert summary(tmp_path / "run")["updates"] == 60


@pytest.mark.parametrize(
    ("settings", "edits"),
    [
        ("critic.members=5", []),
        ("control.every=50", []),
        ("gamma=0.5", [(", **cfg.loss_options()", "")]),
    ],
)
def test_a_setting_that_nothing_applies_is_refused_and_never_recorded(settings, edits, tmp_path):
    main = script(tmp_path, EXAMPLE, *edits)["main"]
    with pytest.raises(InputError, match=f"Nothing in this run applies {settings}\\."):
        main.run(tiny(tmp_path / "run", settings))
    assert not (tmp_path / "run").exists()
    main.run(tiny(tmp_path / "run"))
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    *groups, name = settings.partition("=")[0].split(".")
    assert name not in (config.get(groups[0], {}) if groups else config) and config["tau"] == 0.005


def test_a_setting_that_is_read_only_in_the_loop_counts_as_applied(tmp_path):
    edits = [
        ("    quantiles: int = 16", "    quantiles: int = 16\n    bonus: float = 0.0"),
        (
            "            run.report()",
            "            run.record(bonus=cfg.bonus)\n            run.report()",
        ),
    ]
    script(tmp_path, EXAMPLE, *edits)["main"].run(tiny(tmp_path / "run", "bonus=2"))
    assert helpers.metrics(tmp_path / "run")[-1]["bonus"] == 2


OWN_LEARNER = """
import torch
from torchrl.objectives import SoftUpdate
from trl_components import assembly, modules, objectives, settings, training

class Words(modules.Encoder):
    def __init__(self):
        super().__init__(["instruction"], 8)
        self.embedding, self.mix = torch.nn.Embedding(258, 2), torch.nn.Linear(64, 8)

    def encode(self, observation):  # It needs all 32 places, also in replay's batches.
        return self.mix(self.embedding(observation["instruction"]).flatten(-2))

def make_policy(cfg, observations, actions):
    return modules.SquashedGaussianActor(Words(), actions, hidden=cfg.hidden)

@assembly.recipe(settings.SACSettings, policy=make_policy)
def main(cfg):
    actor = make_policy(cfg, *assembly.env_spaces(cfg))
    critics = modules.CriticEnsemble(Words(), actor.action_space, hidden=cfg.hidden)
    loss = objectives.SACLoss(actor, critics, alpha_init=0.05)
    group = training.Group(loss.out_keys, torch.optim.Adam(loss.parameters(), 0.01))
    targets = [SoftUpdate(loss, tau=0.1)]
    learner = training.Learner(loss, {"all": group}, targets, compile=cfg.compile)
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    with assembly.open_run(cfg) as run:
        run.track(policy=actor, collector=collector, learner=learner, replay=replay)
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            for batch in replay.batches(run.updates_due):
                learner.update(batch)
            run.report()
        run.finish()
"""


def test_an_own_text_encoder_and_an_own_learner_get_their_words_and_init_from(tmp_path, capsys):
    mine, task = script(tmp_path, OWN_LEARNER), "env.id=tests.toys:Signpost-v0 eval.episodes=20"
    first = mine["main"].run(tiny(tmp_path / "a", f"{task} total_steps=200"))
    assert first["eval_return"] > 0.7
    cli.main(["eval", str(tmp_path / "a")])
    assert f"Return {first['eval_return']:.2f} (" in capsys.readouterr().out
    actor = modules.SquashedGaussianActor(mine["Words"](), helpers.box(1), hidden=[16])
    orders = [{"place": [0.0], "order": text} for text in ("go left", "Go right!")]
    assert np.sign(load_policy(tmp_path / "a", actor=actor).act(orders)).tolist() == [[-1], [1]]

    with pytest.warns(match="untrained"):
        start = f"{task} total_steps=10 init_from={tmp_path / 'a'}"
        assert mine["main"].run(tiny(tmp_path / "b", start))["eval_return"] == first["eval_return"]
    old, new = (newest_checkpoint(tmp_path / name)["parts"]["learner"]["loss"] for name in "ab")
    assert new["log_alpha"] == old["log_alpha"]
    assert torch.equal(
        new["target_qvalue_network_params.net.0.weight"], old["qvalue_network.net.0.weight"]
    )


def test_run_raises_where_the_command_exits(tmp_path, capsys):
    main = cli.find_recipe("sac")
    with pytest.raises(InputError, match="Did you mean 'lr'"):
        main.run(["lrr=1"])
    assert "Did you mean 'lr'" in refusal(capsys, ["sac", "lrr=1"])
    assert main.run(tiny(tmp_path))["eval_return"] == summary(tmp_path)["eval_return"]


@pytest.mark.parametrize(
    "file", [*(f"recipes/{x}.py" for x in cli.RECIPES), "examples/own_method.py"]
)
def test_a_recipe_shows_its_method_on_one_page_in_public_names(file):
    source = (ROOT / file).read_text()
    nodes, packages, used = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        assert not isinstance(node, ast.Import) or "trl_components" not in ast.unparse(node)
        if isinstance(node, ast.ImportFrom) and node.module == "trl_components":
            packages |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("trl_components."):
            used |= {(node.module.partition(".")[2], alias.name) for alias in node.names}
    for node in (node for node in nodes if isinstance(node, ast.Attribute)):
        assert not node.attr.startswith("_")
        if isinstance(node.value, ast.Name) and node.value.id in packages:
            used.add((node.value.id, node.attr))
    for package, name in used:
        assert "." not in package
        assert name in importlib.import_module(f"trl_components.{package}").__all__
    assert any(p == "objectives" and name.endswith("Loss") for p, name in used)
    assert any(
        p == "modules" and name.endswith(("nActor", "cActor", "_actor", "Network"))
        for p, name in used
    )
    assert len(source.splitlines()) <= 75


SAC = (ROOT / "recipes/sac.py").read_text()


def test_a_setting_under_the_name_of_a_group_of_the_librarys_is_refused(tmp_path):
    with pytest.raises(InputError, match="memory is a group of the library's. Rename MySettings"):
        script(tmp_path, EXAMPLE, ("quantiles: int = 16", "memory: int = 16"))


def test_copies_of_the_settings_and_other_names_for_them_count_and_printing_does_not(tmp_path):
    edits = [
        ("    quantiles: int = 16", "    quantiles: int = 16\n    bonus: float = 0.0"),
        (
            "class Pinball",
            'def pay(config):\n    "cfg.gamma"\n    return config.bonus\nclass Pinball',
        ),
        (
            "    actor = make",
            "    print(cfg := __import__('copy').deepcopy(cfg))\n    actor = make",
        ),
        (", **cfg.loss_options()", ""),
    ]
    main = script(tmp_path, EXAMPLE, *edits)["main"]
    with pytest.warns(match="Nothing in this run applied bonus=2"):
        main.run(tiny(tmp_path / "a", "bonus=2"))
    with pytest.raises(InputError, match="applies gamma=0.5"):
        main.run(tiny(tmp_path / "b", "gamma=0.5 replay.n_step=3 normalize_rewards=std"))
    main = script(tmp_path, EXAMPLE, edits[-1], ("= 16", "= 16\n    gamma = 0.5"))["main"]
    with pytest.warns(match="applies the class's gamma=0.5"):
        main.run(tiny(tmp_path / "c"))


def test_a_policy_that_its_weights_do_not_hold_is_never_scored_in_silence(tmp_path, capsys):
    hook = "    actor.net.register_forward_pre_hook(lambda net, x: -x[0])\n    critics = "
    script(tmp_path, SAC, ("    critics = ", hook))["main"].run(tiny(tmp_path / "a"))
    assert "acted differently from this module" in refusal(capsys, ["eval", tmp_path / "a"])

    features = "        last = nn.Linear(hidden[-1], out_features)\n        B = torch.randn(1)\n"
    features += "        last.register_forward_hook(lambda layer, x, y: y + B)\n"
    ending = "        return nn.Sequential(*layers, nn.Linear(hidden[-1], out_features))"
    edit = ending, f"{features}        return nn.Sequential(*layers, last)"
    result = script(tmp_path, EXAMPLE, edit)["main"].run(tiny(tmp_path / "b"))
    cli.main(["eval", str(tmp_path / "b")])
    assert f"Return {result['eval_return']:.2f} (" in capsys.readouterr().out


def test_the_right_recipe_is_found_among_several_under_any_name(tmp_path, capsys):
    first = "@assembly.recipe(SACSettings)\ndef pretrain(cfg): pass\n@assembly.recipe("
    edits = [("@assembly.recipe(", first), ('if __name__ == "__main__":\n    main()', "")]
    source = SAC + "\ntrain = main\ndel main\npretrain([])\n"
    script(tmp_path, source, *edits)["train"].run(tiny(tmp_path / "run"))
    cli.main(["resume", str(tmp_path / "run"), "total_steps=110"])
    assert summary(tmp_path / "run")["updates"] == 60


def test_stock_networks_are_scored_even_if_their_script_cannot_be_imported(tmp_path, capsys):
    (tmp_path / "needed").touch()
    source = f"{SAC}\nopen({str(tmp_path / 'needed')!r}).close()"
    result = script(tmp_path, source)["main"].run(tiny(tmp_path / "run"))
    (tmp_path / "needed").unlink()
    with pytest.warns(match="Cannot import|plain Pendulum"):
        cli.main(["eval", str(tmp_path / "run")])
    assert f"Return {result['eval_return']:.2f} (" in capsys.readouterr().out


def test_a_hook_that_changes_gamma_resumes_and_one_that_changes_the_policy_is_not_scored(tmp_path):
    hooks = """        run.every(60, lambda run: setattr(loss, "gamma", 0.5))
        run.every(100, lambda run: actor.net[2].bias.data.fill_(9))
        while run.active:"""
    main = script(tmp_path, SAC, ("        while run.active:", hooks))["main"]
    whole = main.run(tiny(tmp_path / "whole", "eval.every=50"))
    main.run(tiny(tmp_path / "parts", "eval.every=50 total_steps=70"))
    main.run(tiny(tmp_path / "parts", "eval.every=50 resume=true"))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert whole["eval_return"] == main.run(tiny(tmp_path / "other"))["eval_return"]


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss"])
def test_torchrls_own_losses_save_and_resume_in_a_recipe(name, tmp_path):
    own = f"""    from torchrl import data, modules as stock, objectives as losses
    actor = stock.Actor(stock.MLP(3, 1, num_cells=[8]))
    critic = stock.ValueOperator(stock.MLP(4, 1, num_cells=[8]), ["observation", "action"])
    bounds = {{"action_spec": data.Bounded(-2, 2, (1,))}} if "TD3" in {name!r} else {{}}
    loss = losses.{name}(actor, critic, **bounds)
    learner = """
    main = script(tmp_path, SAC, ("    learner = ", own))["main"]
    main.run(tiny(tmp_path / "run"))
    assert main.run(tiny(tmp_path / "run", "resume=true total_steps=120"))["updates"] == 70
    assert "grad_norm_actor" in helpers.metrics(tmp_path / "run")[-1]
