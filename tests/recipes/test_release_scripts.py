"""The scripts of earlier releases, unchanged, on today's library."""

import runpy
from pathlib import Path

import pytest

from tests.helpers import arguments, assert_same_run, train
from tests.training.test_distributed import RECIPES
from trl_components import cli

SCRIPTS = sorted((Path(__file__).parents[1] / "fixtures").glob("release-*/recipes/*.py"))
EXAMPLES = sorted((Path(__file__).parents[1] / "fixtures").glob("release-*/examples/*.py"))


@pytest.mark.parametrize("file", SCRIPTS, ids=lambda file: file.stem)
def test_a_released_recipe_makes_the_run_that_todays_makes(file, tmp_path):
    settings = f"{RECIPES[file.stem]} normalize=true"
    runpy.run_path(str(file))["main"](arguments(file.stem, tmp_path / "old", settings)[1:])
    train(file.stem, tmp_path / "new", settings)
    assert_same_run(tmp_path / "old", tmp_path / "new")
    for command in ("resume", "eval"):
        cli.main([command, str(tmp_path / "old")])
    assert_same_run(tmp_path / "old", tmp_path / "new")


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_a_released_example_is_still_the_one_that_is_tested(file):
    # Once an example has to change, its released version needs a test of its own.
    assert (Path(__file__).parents[2] / "examples" / file.name).read_text() == file.read_text()
