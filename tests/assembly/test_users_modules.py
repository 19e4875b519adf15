"""Users' modules: they change the working folder, fail on import, or come with someone's run."""

import itertools
import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from torchrl.envs import GymEnv, SerialEnv
from trl_components.recipes import sac

from tests.helpers import TINY, arguments, refusal, summary, train
from trl_components import cli
from trl_components.errors import InputError, import_extra
from trl_components.runs.files.folder import RunFolder

ROOT, NUMBERS = Path(__file__).parents[2], itertools.count()
SHORT = "total_steps=60 eval.max_steps=5"
LEVEL = """
import os, pathlib, gymnasium as gym, numpy as np
HOME = pathlib.Path(__file__).parent
ON_IMPORT
class Level(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    def __init__(self, file="level.txt"):
        ON_INIT
        self.reward = float(pathlib.Path(file).read_text())
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}
    def step(self, action):
        ON_STEP
        return np.zeros(1, "f"), self.reward, True, False, {}
"""
MOVES = {
    "ON_IMPORT": ("os.chdir(HOME / 'assets')", 7),
    "ON_INIT": ("os.chdir('assets')", 7),
    "ON_STEP": ("os.chdir(HOME / 'assets')", 3),
}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Saves a module in the working folder, under a name that no other test has imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def save(source):
        name = f"users_module_{next(NUMBERS)}"
        (tmp_path / f"{name}.py").write_text(source)
        sys.path_importer_cache.pop(str(tmp_path), None)
        return name

    return save


@pytest.fixture(params=MOVES)
def moving(request, module, tmp_path):
    """The settings of an environment that goes to assets/, and the return that it should give."""
    (tmp_path / "assets").mkdir()
    (tmp_path / "level.txt").write_text("3")
    (tmp_path / "assets/level.txt").write_text("7")
    source = LEVEL.replace(request.param, MOVES[request.param][0])
    for other in MOVES:
        source = source.replace(other, "pass")
    yield f"env.id={module(source)}:Level {SHORT}", MOVES[request.param][1]
    assert Path.cwd() == tmp_path and os.listdir("assets") == ["level.txt"]  # noqa: PTH208


def test_each_relative_path_keeps_its_meaning(moving, tmp_path, capsys):
    settings, score = moving
    rows = np.linspace(-1, 1, 40, dtype="f")[:, None]
    steps = {"observations": rows, "next_observations": rows / 2, "actions": rows}
    np.savez("steps.npz", **steps, rewards=rows[:, 0], terminals=np.ones(40, bool))
    first = sac.main.run(f"{TINY} {settings} run_dir=a replay.memmap=true")
    assert (first["eval_return"], first["run_dir"]) == (score, str(tmp_path / "a"))
    sac.main.run(f"{TINY} {settings} run_dir=b init_from=a data.source=steps.npz")
    config = RunFolder("b").read_config()
    assert (config["init_from"], config["data"]["source"]) == ("a", "steps.npz")
    cli.main(["resume", "b", "total_steps=70"])
    assert summary(tmp_path / "b")["env_steps"] == 70
    cli.main(["eval", "b"])
    assert f"Return {score}.00 (" in capsys.readouterr().out


def test_so_does_the_default_folder(moving, tmp_path):
    result = sac.main.run(f"{TINY} {moving[0]} replay.memmap=true")
    assert Path(result["run_dir"]).parent == tmp_path / "runs"


def test_each_job_of_a_sweep_starts_in_the_commands_folder(moving, tmp_path):
    settings, score = moving
    Path("mine.yaml").write_text("lr: 0.01")
    cli.main(arguments("sac", "sweep", f"{settings} --config mine.yaml -m seed=0,1"))
    assert [summary(tmp_path / f"sweep/seed={n}")["eval_return"] for n in (0, 1)] == [score] * 2


def test_a_script_that_changes_folder_as_it_loads_is_resumed_and_scored(module, tmp_path, capsys):
    (tmp_path / "elsewhere").mkdir()
    start = f"import os\nos.chdir({str(tmp_path / 'elsewhere')!r})\n"
    source = (
        (ROOT / "recipes/sac.py").read_text().replace("from gymnasium", f"{start}from gymnasium")
    )
    __import__(module(source)).main.run(f"{TINY} {SHORT} run_dir=../a")
    os.chdir(tmp_path)
    cli.main(["resume", "a", "total_steps=70"])
    cli.main(["eval", "a"])
    assert summary(tmp_path / "a")["env_steps"] == 70
    assert f"Return {summary(tmp_path / 'a')['eval_return']:.2f} (" in capsys.readouterr().out


TYPOS = {
    "import nummpy": ModuleNotFoundError,
    "import mujoco_helpers": ModuleNotFoundError,
    "from gymnasium import Wraper": ImportError,
    "import gymnasium; gymnasium.Wraper": AttributeError,
    "int('x')": ValueError,
    "len(3)": TypeError,
}


@pytest.mark.parametrize("typo", TYPOS)
@pytest.mark.parametrize(
    "setting",
    [
        "env.wrappers=[{}:Mine]",
        "env.wrappers=[{}.Mine]",
        "env.id={}:Mine",
        "env.id={}:Mine-v0 env.native_vector=true",
        "env.id=Lazy-v0",
    ],
)
def test_an_error_inside_a_module_keeps_its_traceback(setting, typo, module, monkeypatch):
    name = module(typo)
    spec = gym.envs.registration.EnvSpec("Lazy-v0", f"{name}:Mine")
    monkeypatch.setitem(gym.registry, "Lazy-v0", spec)
    with pytest.raises(TYPOS[typo]) as caught:
        cli.main(arguments("sac", "run", setting.format(name)))
    assert not isinstance(caught.value, InputError)
    assert Path(caught.traceback[-1].path).name == f"{name}.py"


def test_so_does_one_in_a_packages_module_or_in_a_function(module, tmp_path):
    (tmp_path / "users_package").mkdir()
    (tmp_path / "users_package/inner.py").write_text("import nummpy")
    late = module("def make():\n    import nummpy")
    for setting in ("env.wrappers=[users_package.inner.Mine]", f"env.id={late}:make"):
        with pytest.raises(ModuleNotFoundError, match="nummpy"):
            cli.main(arguments("sac", "run", setting))


def test_and_one_in_a_termination_rules_module(module):
    with pytest.raises(ModuleNotFoundError, match="nummpy"):
        cli.main(arguments("vaml", "run", f"model.termination={module('import nummpy')}:rule"))


def test_an_extra_that_is_installed_but_broken_is_not_called_missing(module):
    with pytest.raises(ImportError, match="libGL"):
        import_extra(module("raise ImportError('libGL.so.1')"), "Atari", "atari")


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("nowhere.inner:Mine", "No module named 'nowhere'"),
        ("gymnasium.wrapers:TimeLimit", "No module named 'gymnasium.wrapers'"),
        ("gymnasium.wrappers:TimeLimt", "Did you mean 'TimeLimit'"),
        ("TimeLimit", "Write module:Name"),
    ],
)
def test_a_name_that_leads_nowhere_gets_a_message(wrapper, message, tmp_path, capsys):
    said = refusal(capsys, arguments("sac", tmp_path, f"env.wrappers=[{wrapper}]"))
    assert f"There is no wrapper '{wrapper}'" in said and message in said


LOUD = "import sys\nprint('it runs', file=sys.stderr)\n"


def test_a_file_is_named_before_it_is_imported(module, tmp_path, capsys):
    (tmp_path / "loud_package").mkdir()
    (tmp_path / "loud_package/__init__.py").write_text(LOUD)
    (file := tmp_path / "loud_package/inner.py").write_text("from gymnasium import Wrapper")
    train("sac", tmp_path / "a", f"{SHORT} eval.env.wrappers=[loud_package.inner:Wrapper]")
    for command in ("eval a", "resume a", "sac --config a/config.yaml run_dir=b"):
        del sys.modules["loud_package"], sys.modules["loud_package.inner"]
        capsys.readouterr()
        cli.main(command.split())
        assert f"Importing {file}, " in capsys.readouterr().err.partition("it runs")[0]


def test_so_is_the_copy_of_a_script(module, tmp_path, capsys):
    name = module((ROOT / "recipes/sac.py").read_text() + LOUD)
    __import__(name).main.run(f"{TINY} {SHORT} run_dir=a")
    (tmp_path / f"{name}.py").unlink()
    for command in ("eval", "resume"):
        capsys.readouterr()
        cli.main([command, "a"])
        before, ran, _ = capsys.readouterr().err.partition("it runs")
        assert ran and f"Importing {tmp_path}/a/source/{name}.py, " in before


@pytest.mark.parametrize("command", ["", "sac", "eval", "resume", "export", "dataset"])
def test_help_says_that_code_is_imported(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--help"])
        sys.exit()
    assert "that you trust" in " ".join(capsys.readouterr().out.split())


def test_eval_refuses_to_score_without_the_script_that_makes_the_environment(module, capsys):
    own = (
        "import gymnasium as gym\nopen('needed').close()\n"
        "class Mine(SACSettings):\n"
        "    def env_factory(self, task=None):\n"
        "        return lambda: gym.make('Pendulum-v1', g=1)\n"
        "@assembly.recipe(Mine"
    )
    Path("needed").touch()
    name = module(
        (ROOT / "recipes/sac.py").read_text().replace("@assembly.recipe(SACSettings", own)
    )
    __import__(name).main.run(f"{TINY} {SHORT} run_dir=a")
    Path("needed").unlink()
    said = refusal(capsys, ["eval", "a"])
    assert "open('needed')" in said and "no score is right without it" in said


def test_resume_refuses_another_folder(tmp_path, capsys):
    assert "Leave out run_dir=b" in refusal(capsys, ["resume", tmp_path, "run_dir=b"])


def unstarted_batch():
    return SerialEnv(2, lambda: GymEnv("Pendulum-v1"))


def test_a_factory_may_give_a_batch_that_has_not_started(tmp_path):
    found = train("sac", tmp_path, f"env.id={__name__}:unstarted_batch env.num_envs=2")
    assert found["updates"] == 50 and -2000 < found["eval_return"] < 0
