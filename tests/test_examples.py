import doctest
import importlib
import re
from pathlib import Path

import pytest

import tests.toys  # noqa: F401 (registers Mimic-v0)
from tests.helpers import train
from trl_components.collectors import evaluate

ROOT = Path(__file__).parents[1]


def example(name):
    return importlib.import_module(f"examples.{name}").main


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("loss_in_torchrl_script", {"frames": 300}),
        ("collector_in_torchrl_trainer", {"frames": 300}),
        ("own_loss_in_learner", {}),
    ],
)
def test_examples_learn_a_toy_task(name, options):
    assert (
        evaluate("Mimic-v0", example(name)("Mimic-v0", **options), episodes=30).mean_return > -0.2
    )


@pytest.mark.parametrize("kind", ["processes", "ray"])
def test_torchrls_collectors_feed_our_replay_and_learner(kind):
    if kind == "ray":
        pytest.importorskip("ray")
    actor = example("torchrl_collectors")(kind, "tests.toys:Mimic-v0", frames=300)
    assert evaluate("Mimic-v0", actor, episodes=30).mean_return > -0.2


def test_the_plain_loop_clones_its_teacher():
    assert example("collector_in_plain_loop")() > 300


@pytest.mark.parametrize(
    "name", ["sac", "td3", "td7", "drqv2", "iql", "dqn", "rainbow", "model", "vaml", "finetune"]
)
def test_examples_in_docstrings_run(name):
    result = doctest.testmod(importlib.import_module(f"trl_components.objectives.{name}"))
    assert result.attempted and not result.failed


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {}
    for folder in {*re.findall("runs/(?:pendulum|rates)", text)}:
        train("sac", tmp_path / folder)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        scope = {} if page.name == "README.md" else scope  # Each of its examples stands alone.
        exec(compile(block, str(page), "exec"), scope)
    assert len(scope) > 1


def test_the_manual_shows_the_example_as_it_is():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/composing.md").read_text(), re.DOTALL)[
        1
    ]
    assert shown in (ROOT / "examples/own_method.py").read_text()
