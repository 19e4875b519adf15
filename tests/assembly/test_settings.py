import dataclasses
import importlib
import re
import signal
import subprocess
import sys
from pathlib import Path

import hydra
import pydantic
import pytest
import torch
import yaml

from tests.helpers import TINY, arguments, assert_same_run, refusal, summary, train
from trl_components import assembly, cli, load_policy
from trl_components.errors import InputError
from trl_components.modules import SquashedGaussianActor
from trl_components.runs import Run
from trl_components.runs.files.folder import RunFolder
from trl_components.settings import ContinualSettings, SACSettings
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import load_settings
from trl_components.settings.sources import packaged, presets
from trl_components.settings.usage import values_of

ROOT = Path(__file__).parents[2]


def settings(*argv):
    parsed = parse_arguments(SACSettings, [str(argument) for argument in argv])
    return load_settings(SACSettings, parsed.overrides, parsed.file)


@pytest.mark.parametrize("text", ["1e5", "100_000", "100000", "1.0E+5"])
def test_numbers_as_people_type_them(text, tmp_path):
    (tmp_path / "a.yaml").write_text(f"total_steps: {text}\nlr: 3e-4")
    assert settings(f"total_steps={text}").total_steps == 100_000
    from_file = settings("--config", tmp_path / "a.yaml")
    assert (from_file.total_steps, from_file.lr) == (100_000, 0.0003)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(encoding, tmp_path):
    text = "seed: 3\r\n# é\r\npreset: redq\r\nenv.id: Hopper-v5\r\nlr: 0.5\r\neval:\r\n"
    (tmp_path / "my file.yaml").write_bytes(text.encode(encoding))
    cfg = settings("--config-path", tmp_path, "--config-name", "my file", "seed=4")
    assert (cfg.seed, cfg.env.id, cfg.lr, cfg.critic.members) == (4, "Hopper-v5", 0.5, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "duplicate key"),
        ("seed=1", "name: value"),
        ("a: [", "not valid YAML"),
        ("env.kwargs.goals: [(1, 2), (3, 4)]", "splits this tuple"),
        ("recipe: td3", "of the recipe 'td3'"),
    ],
)
def test_bad_files_are_explained(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        settings("--config", tmp_path / "a.yaml")


def test_a_files_defaults_list_is_applied(tmp_path):
    (tmp_path / "a.yaml").write_text("defaults: [sac, preset/sac-redq, _self_]\nlr: 0.5")
    cfg = settings("--config", tmp_path / "a.yaml")
    assert (cfg.critic.members, cfg.lr) == (10, 0.5)


def test_a_scenario_can_choose_td3_with_its_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text("algorithm: td3\ntasks: [{name: only}]")
    cfg = load_settings(ContinualSettings, {"scenario": str(tmp_path / "a.yaml")})
    assert (cfg.policy_delay, cfg.control.every, len(cfg.tasks)) == (2, 2000, 1)


def test_a_run_without_updates_says_so(tmp_path):
    with pytest.warns(match="the policy will be untrained"):
        train("sac", tmp_path, "total_steps=50")


def test_a_signal_ends_a_whole_sweep(tmp_path, monkeypatch, capsys):
    report, stop = Run.report, signal.SIGTERM
    monkeypatch.setattr(Run, "report", lambda run: (signal.raise_signal(stop), report(run)))
    refusal(capsys, arguments("sac", tmp_path, "-m seed=0,1"), code=143)
    assert [folder.name for folder in tmp_path.glob("seed*")] == ["seed=0"]


def test_overrides_take_hydras_forms():
    cfg = settings(
        "+env.kwargs.g=9.8", "env.kwargs.name=é", "hidden=[8, 8]", "run_dir=runs/${seed} (a,b)"
    )
    assert (cfg.env.kwargs, cfg.hidden, cfg.run_dir) == (
        {"g": 9.8, "name": "é"},
        [8, 8],
        "runs/0 (a,b)",
    )


@pytest.mark.parametrize("recipe", cli.RECIPES)
def test_every_preset_loads_and_help_lists_it(recipe, capsys):
    kind = importlib.import_module(f"trl_components.recipes.{recipe}").main.settings
    cli.main([recipe, "--help"])
    shown = capsys.readouterr().out
    assert "total_steps" in shown
    for name in presets(recipe):
        assert load_settings(kind, {"preset": name}).preset == name and name in shown


def test_a_runs_config_starts_the_same_run_in_a_folder_with_spaces_and_accents(tmp_path):
    first, second = tmp_path / "première série", tmp_path / "l'été, (2)"
    train("td3", first, "seed=5 optim.critic.name=RMSprop optim.actor.lr=0.01 replay.memmap=true")
    cli.main(["td3", "--config", str(first / "config.yaml"), f"run_dir={second}"])
    cli.main(["resume", str(second)])
    assert_same_run(first, second)


@pytest.mark.parametrize(
    "launcher",
    ["basic", *(pytest.param(x, marks=pytest.mark.slow) for x in ("joblib", "submitit_local"))],
)
def test_a_sweep_gives_each_run_a_folder(launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeds = "seed=1" if launcher == "submitit_local" else "seed=0,1"
    cli.main([*arguments("sac", tmp_path / "é sweep", f"-m {seeds} hydra/launcher={launcher}")])
    folders = sorted((tmp_path / "é sweep").glob("[a-z]*"))
    assert [folder.name for folder in folders] == (
        ["seed=0", "seed=1"] if "," in seeds else ["run"]
    )
    assert yaml.safe_load((folders[-1] / "config.yaml").read_text())["seed"] == 1
    assert summary(folders[-1])["env_steps"] == 100


def test_a_copied_recipe_with_a_swapped_layer_resumes_and_asks_for_its_module(tmp_path):
    source = (ROOT / "recipes/sac.py").read_text()
    edit = "    import torch\n    actor.net[1] = torch.nn.Tanh()\n    learner = "
    (tmp_path / "mine.py").write_text(source.replace("    learner = ", edit))
    subprocess.run(
        [sys.executable, "mine.py", *TINY.split(), "run_dir=run"], cwd=tmp_path, check=True
    )
    cli.main(["resume", str(tmp_path / "run"), "total_steps=120"])
    assert summary(tmp_path / "run")["updates"] == 70
    with pytest.raises(InputError, match="actor="):
        load_policy(tmp_path / "run")
    env = settings().env_factory()()
    actor = SquashedGaussianActor(env.observation_space, env.action_space, hidden=[16])
    before = actor.net[0].weight.clone()
    actor.net[1] = torch.nn.Tanh()
    load_policy(tmp_path / "run", actor=actor)
    assert not torch.equal(actor.net[0].weight, before)


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, pydantic.dataclasses.dataclass, None])
def test_a_subclass_gives_new_defaults(decorate):
    class Mine(SACSettings):
        gamma: float = 0.5
        tau = 0.25
        alpha = {"init": 0.125}
        widths: list[int] = dataclasses.field(default_factory=lambda: [3])

    kind = assembly.recipe(decorate(Mine) if decorate else Mine)(lambda cfg: None).settings
    cfg = load_settings(kind, {})
    assert (cfg.gamma, cfg.tau, cfg.alpha.init, cfg.alpha.fixed, cfg.widths) == (
        0.5,
        0.25,
        0.125,
        False,
        [3],
    )
    assert load_settings(kind, {"gamma": 0.75, "preset": "redq"}).gamma == 0.75


@pytest.mark.parametrize("recipe", cli.RECIPES)
def test_help_and_mistakes_are_answered_without_torch(recipe):
    code = f"""
import contextlib, runpy, sys
from trl_components import cli
for argv in ("--help", "{recipe} --help", "{recipe} lrr=1", "{recipe} -m lr=1,x"):
    with contextlib.suppress(SystemExit):
        cli.main(argv.split())
runpy.run_path("{ROOT}/recipes/{recipe}.py")["main"](["-h"])
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("total_steps:") == 2 and done.stderr.count("error: ") == 2


def test_settings_load_inside_a_users_own_hydra_application():
    with hydra.initialize(version_base="1.3"):
        assert packaged("td3", "preset/td3-paper")["lr"] == 0.0003
        assert hydra.compose(overrides=["+mine=1"]).mine == 1


def test_optuna_looks_for_the_highest_return(tmp_path):
    search = "-m hydra/sweeper=optuna hydra.sweeper.n_trials=3 hydra.sweeper.sampler.seed=0"
    search += f" hydra.sweeper.storage='sqlite:///{tmp_path}/study.db'"
    search += " lr=tag(log,interval(1e-4,1e-1)) activation=choice(elu,tanh) seed=3"
    cli.main(arguments("sac", tmp_path, search))
    configs = [yaml.safe_load(x.read_text()) for x in sorted(tmp_path.glob("trial-*/config.yaml"))]
    assert len({config["lr"] for config in configs}) == 3
    assert all(x["activation"] in ("elu", "tanh") and x["seed"] == 3 for x in configs)
    best = yaml.safe_load((tmp_path / ".hydra/optimization_results.yaml").read_text())["best_value"]
    assert best == max(summary(folder)["eval_return"] for folder in tmp_path.glob("trial-*"))


ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "more than 20,000 values"),
        ("a: &a [*a]", "holds itself"),
        ("hidden: " + "[" * 150 + "]" * 150, "more than 24 deep"),
        ("hidden: " + "[" * 5_000 + "]" * 5_000, "more than 24 deep"),
        ("defaults: 3", "defaults list"),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
        ("seed: ${seed}", "Cannot resolve seed"),
        # The open bracket would be an error of its own, if reading went on to the end.
        ("hidden: [" + "1," * 400_000, "more than 20,000 values"),
        ("lr: (" + "-" * 100_000 + "1)", "Cannot use lr="),
        ("lr: ???", "lr is ???, so it needs a value"),
    ],
    ids=range(10),
)
def test_a_file_past_a_limit_is_refused(text, message, tmp_path, capsys):
    (tmp_path / "big.yaml").write_text(text)
    assert message in refusal(capsys, ["sac", "--config", tmp_path / "big.yaml"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.num_envs=100000", "env.num_envs=100000 is above the limit of 4,096"),
        ("-m seed=range(10000000)", "seed=.*more than 10,000 values"),
        ("-m seed=range(200) batch_size=range(1,200)", "seed, batch_size make 39,800 runs"),
        ("hidden=[1000000,1000000]", "hidden=.*16384"),
        ("hidden=[16384,16384,16384]", "hidden=.*268,435,456 weights"),
        ("batch_size=1e9", "batch_size=.*1048576"),
        ("hidden=" + "[" * 150 + "]" * 150, "'hidden' is too large"),
        ("-m seed=shuffle(range(1000000000000))", "seed=.*more than 10,000 values"),
        ("-m seed=range(0)", "seed=.*no values"),
        ("-m seed=range(0,5,0)", "Cannot sweep seed=.*zero"),
        ("-m seed=0,1 resume=true", "resume=true needs the folder"),
        ("seed=" + "9" * 5_000, "Cannot use seed="),
    ],
    ids=range(12),
)
def test_a_setting_past_its_limit_is_refused(settings, message, capsys):
    assert re.search(message, refusal(capsys, ["sac", *settings.split()]))


def test_running_out_of_memory_names_the_settings(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trl_components.assembly.build_head", lambda cfg: torch.empty(2**50))
    assert "Out of memory. Lower hidden" in refusal(capsys, arguments("sac", tmp_path))


def test_words_and_numbers_mean_what_they_say(tmp_path):
    parsed = parse_arguments(SACSettings, ["run_dir=None", "hidden=(64,64)"]).overrides
    (tmp_path / "a.yaml").write_text("seed: 010\nenv: {kwargs: {day: 2026-01-02, time: 1:30}}")
    cfg = load_settings(SACSettings, parsed, tmp_path / "a.yaml")
    assert (cfg.run_dir, cfg.hidden, cfg.seed) == (None, [64, 64], 10)
    assert cfg.env.kwargs == {"day": "2026-01-02", "time": "1:30"}


def test_none_in_a_file_is_null_unless_it_is_quoted(tmp_path):
    text = "run_dir: None\nthreads: None\npreset: None\nlr: ???\nlog: {project: None}\n"
    (tmp_path / "a.yaml").write_text(text + "env: {kwargs: {a: None, b: 'None'}}")
    cfg = settings("--config", tmp_path / "a.yaml", "lr=0.5", "env.kwargs.c=-007")
    assert (cfg.run_dir, cfg.threads, cfg.preset, cfg.log.project) == (None, None, None, "None")
    RunFolder(tmp_path).write_config(cfg.env.kwargs)
    assert RunFolder(tmp_path).read_config() == {"a": None, "b": "None", "c": -7}


def test_a_sweep_takes_choices_of_text_and_its_last_argument_wins():
    argv = "-m env.id=choice(A-v0,b:B-v0) seed=0,1 seed=2 hidden=[8,8],[4] env.kwargs.a='1',1"
    parsed = parse_arguments(SACSettings, argv.split())
    assert parsed.overrides == {"seed": 2}
    assert parsed.swept == {
        "env.id": ["A-v0", "b:B-v0"],
        "hidden": [[8, 8], [4]],
        "env.kwargs.a": ["1", 1],
    }


def test_a_parallel_job_does_not_take_joblibs_threads_for_the_users(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\n"
        "from trl_components.settings import SACSettings\n"
        "from trl_components.settings.arguments import parse_arguments\n"
        "from trl_components.settings.loading import load_settings\n"
        "from trl_components.settings.sweeps import run_sweep\n"
        "argv = '-m seed=0,1 hydra/launcher=joblib hydra.launcher.n_jobs=2'.split()\n"
        "def launch(cfg):\n"
        "    found = [x in os.environ for x in ('OMP_NUM_THREADS', 'MKL_NUM_THREADS')]\n"
        "    pathlib.Path(f'seed{cfg.seed}').write_text(str(found))\n"
        "load = lambda layer: load_settings(SACSettings, layer)\n"
        "run_sweep(parse_arguments(SACSettings, argv), load, launch)\n"
    )
    monkeypatch.delenv("OMP_NUM_THREADS")
    subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "seed1").read_text() == "[False, True]"


def test_a_refused_run_leaves_no_folder_under_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    argv = ["sac", *TINY.split(), "eval.env.id=CartPole-v1"]
    assert "eval.env has the spaces" in refusal(capsys, argv)
    assert not list(tmp_path.glob("runs/*"))


def test_a_scenario_keeps_its_preset_and_its_tasks_names(tmp_path):
    (file := tmp_path / "tasks.yaml").write_text(
        "preset: salina_td3\ncontrol: {every: 0}\nenv: {kwargs: {max_episode_steps: 5}}\n"
        "tasks: [{name: 1.10}, {name: 'cost \\${x}', negate_actions: 0}]"
    )
    result = train("continual", tmp_path / "run", f"scenario={file} method=finetune")
    assert result["tasks"] == ["1.10", "cost ${x}"]
    cli.main(["resume", str(tmp_path / "run")])
    config = RunFolder(tmp_path / "run").read_config()
    assert (config["algorithm"], config["tasks"][1]["negate_actions"]) == ("td3", [0])


def test_a_subclass_may_name_a_preset_and_have_lists_and_paths():
    class Mine(SACSettings):
        preset = "redq"
        widths: list[int] = [8, 8]
        place: Path = Path("data")
        gama = 0.5

    with pytest.warns(match="Mine.gama is no setting. Did you mean 'gamma'"):
        kind = assembly.recipe(Mine)(lambda cfg: None).settings
    assert load_settings(kind, {}).critic.members == 10
    assert load_settings(kind, {"preset": None}).critic.members == 2
    assert values_of(load_settings(kind, {}))["place"] == "data"


def test_replacing_a_setting_checks_it():
    cfg = load_settings(SACSettings, {})
    assert repr(dataclasses.replace(cfg, total_steps=1e3).total_steps) == "1000"
    with pytest.raises(ValueError, match="less than or equal to 1"):
        dataclasses.replace(cfg, gamma=2)


@pytest.mark.parametrize(
    ("recipe", "beside", "setting"),
    [
        ("sac", "", "critic.atoms=51"),
        ("sac", "", "replay.alpha=0.9"),
        ("sac", "", "trunk=canonical"),
        ("td3", "", "her.moving_share=0.5"),
        ("language_sac", "hindsight.method=none", "hindsight.horizon=2"),
        ("language_sac", "hindsight.method=heir", "hindsight.threshold=0.1"),
        ("vaml", "model.loss=likelihood model.max_epochs=1", "model.critics=target"),
    ],
)
def test_a_setting_that_needs_another_says_so(recipe, beside, setting, tmp_path):
    with pytest.warns(match=f"{setting} has no effect without"):
        train(recipe, tmp_path, f"{beside} {setting} total_steps=60")


def test_undoing_a_preset_gives_no_warning(tmp_path, recwarn):
    train("sac", tmp_path, "preset=fast replay.recent=1 replay.recent_draws=0 total_steps=60")
    assert not [x for x in recwarn if "recent_draws" in str(x.message)]


@pytest.mark.parametrize(("group", "part"), [("lr_schedule", "kind"), ("env.kwargs", "NAME")])
def test_a_group_cannot_be_switched_off_by_null(group, part, tmp_path, capsys):
    said = refusal(capsys, arguments("sac", tmp_path, f"preset=fast {group}=null"))
    assert f"{group} is a group" in said and f"{group}.{part}" in said


def test_a_first_temperature_beside_init_from_says_that_it_is_not_used(tmp_path):
    train("sac", tmp_path / "old", "total_steps=60")
    with pytest.warns(match="alpha.init=0.05 has no effect without alpha.fixed=true"):
        train("sac", tmp_path / "new", f"init_from={tmp_path}/old alpha.init=0.05 total_steps=60")
