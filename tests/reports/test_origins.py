"""Runs whose settings are equal, and stood for different things."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import arguments, train
from trl_components import cli, reports


def seeds_per_group(folder, **options):
    return sorted(row["seeds"] for row in reports.compare([folder], **options).table)


@pytest.fixture
def set_factor(tmp_path, monkeypatch):
    """Writes a wrapper's module, and one that it imports a number from."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "shaping.py").write_text(
        "from gymnasium.wrappers import TransformReward\n"
        "from factors import FACTOR\n"
        "def shape(env): return TransformReward(env, lambda reward: reward * FACTOR)\n"
    )

    def forget():
        for name in ("shaping", "factors"):
            sys.modules.pop(name, None)

    def write(factor, is_imported=True):
        (tmp_path / "factors.py").write_text(f"FACTOR = {factor}\n")
        if is_imported:
            forget()

    yield write
    forget()


def test_an_edited_module_splits_a_report_and_warns_in_eval_and_resume(tmp_path, set_factor):
    for seed, factor in enumerate([1, 1, 100]):
        set_factor(factor)
        train("sac", tmp_path / f"runs/{seed}", f"env.wrappers=[shaping:shape] seed={seed}")
    assert seeds_per_group(tmp_path / "runs") == [1, 2]
    assert seeds_per_group(tmp_path / "runs", ignore=["code"]) == [3]
    for command, last in (("eval", "--episodes=1"), ("resume", "total_steps=150")):
        with pytest.warns(match=r"Changed since .* trained: \S*factors.py\.$"):
            cli.main([command, str(tmp_path / "runs/0"), last])


def test_a_run_that_was_resumed_with_edited_code_is_like_neither_version(tmp_path, set_factor):
    def run(seed, steps):
        settings = f"env.wrappers=[shaping:shape] seed={seed} total_steps={steps} resume=true"
        train("sac", tmp_path / f"runs/{seed}", settings)

    set_factor(1)
    run(0, 120)
    run(1, 100)
    set_factor(100)
    run(2, 120)
    with pytest.warns(match="factors.py"):
        run(1, 120)
    assert seeds_per_group(tmp_path / "runs") == [1, 1, 1]


def test_an_edit_counts_only_once_the_module_is_imported_again(tmp_path, set_factor):
    for seed, factor in enumerate([1, 100]):
        set_factor(factor, is_imported=not seed)
        train("sac", tmp_path / f"runs/{seed}", f"env.wrappers=[shaping:shape] seed={seed}")
    assert seeds_per_group(tmp_path / "runs") == [2]


def test_stored_origins_keep_a_run_apart(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format-3/extended"
    shutil.copytree(stored, tmp_path / "stored")
    config = str(stored / "config.yaml")
    cli.main(["sac", "--config", config, "seed=1", f"run_dir={tmp_path / 'straight'}"])
    table = reports.compare([tmp_path]).table
    assert {row["total_steps.planned"] for row in table} == {"40 then 60", "60"}


def test_another_base_at_the_same_path_splits_a_report(tmp_path):
    base = tmp_path / "base"
    for base_seed, seeds in enumerate([(0, 1), (2,)]):
        train("sac", base, f"seed={base_seed}")
        for seed in seeds:
            train("sac", tmp_path / f"runs/{seed}", f"init_from={base} seed={seed}")
        shutil.rmtree(base)
    assert seeds_per_group(tmp_path / "runs") == [1, 2]
    assert seeds_per_group(tmp_path / "runs", ignore=["init_from"]) == [3]


@pytest.mark.parametrize(("kind", "expected"), [("constant", [2]), ("linear", [1, 1])])
def test_an_extension_is_pooled_with_a_straight_run_unless_its_rate_fell(tmp_path, kind, expected):
    rates = f"lr_schedule.kind={kind}" + " lr_schedule.final=0.1" * (kind == "linear")
    train("sac", tmp_path / "straight", f"{rates} total_steps=150 seed=1")
    train("sac", tmp_path / "extended", rates)
    cli.main(["resume", str(tmp_path / "extended"), "total_steps=150"])
    assert seeds_per_group(tmp_path) == expected


def test_an_extension_past_the_given_end_of_the_rate_warns_even_if_it_logs_no_row(tmp_path):
    rates = "lr_schedule.kind=linear lr_schedule.updates=50"
    train("sac", tmp_path, f"{rates} log.every=1000 eval.every=1000")
    with pytest.warns(match="learning rate of .* to 0 early"):
        cli.main(["resume", str(tmp_path), "total_steps=150"])


def test_a_run_whose_evaluation_changed_on_the_way_is_kept_apart(tmp_path):
    short = "eval.env.kwargs.max_episode_steps=5"
    for seed in (0, 1):
        train("sac", tmp_path / str(seed), f"{short} seed={seed} total_steps=120")
    train("sac", tmp_path / "changed", "seed=2")
    cli.main(["resume", str(tmp_path / "changed"), "total_steps=120", short])
    assert seeds_per_group(tmp_path) == [1, 2]


@pytest.mark.slow
def test_an_edit_to_a_checkout_of_the_library_splits_a_report(tmp_path):
    root, package = Path(__file__).parents[2], tmp_path / "trl_components"
    for source, place in (("trl_components", ""), ("recipes", "recipes"), ("configs", "configs")):
        shutil.copytree(root / source, package / place, dirs_exist_ok=True)
    for seed in (0, 1):
        argv = arguments("sac", tmp_path / f"runs/{seed}", f"seed={seed} total_steps=50")
        subprocess.run([sys.executable, "-m", "trl_components", *argv], cwd=tmp_path, check=True)
        with (package / "objectives/base.py").open("a") as file:
            file.write("EDITED = True\n")
    assert seeds_per_group(tmp_path / "runs") == [1, 1]


CELLS = """
from trl_components import assembly, settings
from trl_components.recipes import sac
SHAPE = {{"factor": {factor}}}
def factor(): return SHAPE["factor"]
def unrelated(): return {unrelated}
def baseline(cfg): factor(); sac.main.function(cfg)
def ours(cfg): factor(); sac.main.function(cfg)
"""


def test_a_notebooks_recipes_are_told_apart_by_their_names_and_the_code_that_they_reach(tmp_path):
    versions = [("ours", 1, 1), ("ours", 1, 2), ("ours", 2, 1), ("baseline", 1, 1)]
    for seed, (name, factor, unrelated) in enumerate(versions):
        source, names = CELLS.format(factor=factor, unrelated=unrelated), {"__name__": "cell"}
        exec(compile(source, "<cell>", "exec"), names)
        recipe = names["assembly"].recipe(names["settings"].SACSettings)(names[name])
        recipe.run(arguments("sac", tmp_path / str(seed), f"seed={seed} total_steps=50")[1:])
    assert seeds_per_group(tmp_path) == [1, 1, 2]
