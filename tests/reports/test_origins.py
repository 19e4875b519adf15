"""Runs whose settings are equal, and stood for different things."""

import shutil
import sys

import pytest

from tests.helpers import train
from trl_components import cli, reports


def seeds_per_group(folder, **options):
    return sorted(row["seeds"] for row in reports.compare([folder], **options).table)


def test_an_edited_wrapper_splits_a_report_and_warns_on_resume(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for seed, factor in enumerate([1, 1, 100]):
        (tmp_path / "shaping.py").write_text(
            "from gymnasium.wrappers import TransformReward\n"
            f"def shape(env): return TransformReward(env, lambda reward: reward * {factor})\n"
        )
        sys.modules.pop("shaping", None)
        train("sac", tmp_path / f"runs/{seed}", f"env.wrappers=[shaping:shape] seed={seed}")
    assert seeds_per_group(tmp_path / "runs") == [1, 2]
    assert seeds_per_group(tmp_path / "runs", ignore=["env.wrappers.code"]) == [3]
    with pytest.warns(match="code of env.wrappers has changed.*shaping.py"):
        cli.main(["resume", str(tmp_path / "runs/0"), "total_steps=150"])
    del sys.modules["shaping"]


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
