"""A setting is what was meant, or is refused with the cause."""

import dataclasses
import functools

import pytest

from tests.helpers import refusal
from tests.reports.folders import fake_run
from trl_components.errors import InputError
from trl_components.runs.files.folder import RunFolder
from trl_components.settings import SACSettings
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import as_dataclass, load_settings
from trl_components.settings.usage import values_of


def settings(*argv, kind=SACSettings):
    parsed = parse_arguments(kind, [str(argument) for argument in argv])
    return values_of(load_settings(kind, parsed.overrides, parsed.file))


@pytest.fixture
def from_file(tmp_path):
    def from_file(text):
        (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
        return settings("--config", tmp_path / "a.yaml")

    return from_file


@pytest.fixture(params=["file", "argument"])
def given(request, from_file):
    def given(name, text):
        is_file = request.param == "file"
        values = from_file(f"{name}: {text}") if is_file else settings(f"{name}={text}")
        return functools.reduce(dict.get, name.split("."), values)

    return given


POINT, COMMA = "the point may separate thousands", "a comma may be a part of one number"
EITHER = f"a decimal comma or a separator of thousands|{COMMA}|gives several values"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("total_steps", "100.000", "total_steps has 100.000.*Write 100000 or 100,"),
        ("total_steps", "'100.000'", POINT),
        ("batch_size", "1.024", POINT),
        ("max_seconds", "3.600", POINT),
        ("critic.v_min", "-1.000", "Write -1000 or -1,"),
        ("hidden", "[1.000, 256]", r"hidden\[0\] has 1.000"),
        ("hidden", "(1.000, 256)", POINT),
        ("env.kwargs", "{limits: [0, 10.000]}", r"env.kwargs.limits\[1\] has 10.000"),
        ("env.kwargs.limits", "(0, 10.000)", POINT),
        ("hidden", "[1,024]", f"has 1,024, where {COMMA}"),
        ("hidden", "[256,2,048]", COMMA),
        ("hidden", "(1,024)", COMMA),
        ("hidden", "[1,536]", COMMA),
        ("critic.hidden", "[2,560,256]", COMMA),
        ("hidden", "[8,192, 256]", COMMA),
        ("optim.actor.kwargs.betas", "[0,9, 0,999]", COMMA),
        ("env.kwargs", "{g: 9,81}", COMMA),
        ("env.kwargs", "{a: {size: 1,500, b: 2}}", COMMA),
        ("env.kwargs.g", "9,81", EITHER),
        ("env.kwargs.size", "1.000.000", EITHER),
        ("env.kwargs.size", "10 000", EITHER),
        ("total_steps", "100,000", EITHER),
        ("total_steps", "100\u202f000", EITHER),
        ("total_steps", "1'000", EITHER),
        ("gamma", "0,99", EITHER),
        ("lr", "1,5e-3", EITHER),
    ],
)
def test_a_number_with_two_readings_is_refused(name, text, cause, given):
    with pytest.raises(InputError, match=cause):
        given(name, text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("total_steps", "100000.0", 100_000),
        ("total_steps", "1.000e5", 100_000),
        ("lr", "0.001", 0.001),
        ("lr", "0.100", 0.1),
        ("gamma", "1.000", 1),
        ("max_seconds", "1.25", 1.25),
        ("env.kwargs.g", "9.807", 9.807),
        ("env.kwargs.g", "-.5", -0.5),
        ("env.kwargs.g", "'9,81'", "9,81"),
        ("env.kwargs.g", "['1,024', '1.000']", ["1,024", "1.000"]),
        ("env.kwargs.address", "192.168.100.200", "192.168.100.200"),
        ("env.kwargs.limits", "[1,100]", [1, 100]),
        ("env.kwargs.limits", "(1,100)", (1, 100)),
        ("env.kwargs.levels", "[01,02,10]", [1, 2, 10]),
        ("env.kwargs.goals", "[[0,1], [2,300]]", [[0, 1], [2, 300]]),
        ("env.kwargs", "{a: [0.5,1], b: 2}", {"a": [0.5, 1], "b": 2}),
        ("hidden", "[256,256]", [256, 256]),
        ("hidden", "[256,256, 256]", [256] * 3),
        ("hidden", "[8,128]", [8, 128]),
        ("hidden", "[1, 500]", [1, 500]),
        ("log.project", "100.000", "100.000"),
        ("log.project", "1,024", "1,024"),
    ],
)
def test_ordinary_spellings_are_taken(name, text, expected, given):
    assert given(name, text) == expected


@pytest.mark.parametrize(
    "sweep",
    ["total_steps=100,000", "lr=0,001", "total_steps=10.000,20.000", "hidden=[1,024],[512]"],
)
def test_so_it_is_in_a_sweep(sweep, capsys):
    said = refusal(capsys, ["sac", "-m", sweep])
    assert POINT in said or COMMA in said


def test_and_in_a_variable_and_in_references(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("STEPS", "100.000")
    assert POINT in refusal(capsys, ["sac", "total_steps=${oc.env:STEPS}"])
    fake_run(tmp_path / "run")
    (file := tmp_path / "scores.yaml").write_text("Env-v0: [0, 3.200]")
    assert POINT in refusal(capsys, ["report", tmp_path, "--references", file])


def test_what_a_run_stores_can_start_another(tmp_path):
    kwargs = {"a": "9,81", "b": "1.000", "c": 1.024, "d": (1, 100), "e": "-.5", "f.g": [0, 9]}
    RunFolder(tmp_path).write_config({"env": {"kwargs": kwargs}, "hidden": [1, 500]})
    values = settings("--config", tmp_path / "config.yaml")
    assert (values["env"]["kwargs"], values["hidden"]) == (kwargs, [1, 500])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("eval.episodes: 3\neval: {episodes: 4}", "gives eval.episodes twice"),
        ("eval: {stop_return: null}\neval.stop_return: 4", "gives eval.stop_return twice"),
        ("env: {kwargs: {g: 1}}\nenv.kwargs.g: 2", "gives env.kwargs.g twice"),
        ("env.kwargs.a: 1\nenv: {kwargs: {a: {b: 2}}}", "gives env.kwargs.a twice"),
        ("optim: {actor.lr: 0.1, actor: {lr: 0.2}}", "gives optim.actor.lr twice"),
        ("env.kwargs.names: {1: a, 1: b}", "duplicate key 1"),
    ],
)
def test_a_setting_that_a_file_gives_twice_is_refused(text, cause, from_file):
    with pytest.raises(InputError, match=cause):
        from_file(text)


def test_dotted_and_nested_names_mix_at_any_depth(from_file):
    values = from_file(
        "optim:\n  actor.lr: 0.25\n  actor: {clip: 2}\n"
        "eval:\neval.episodes: 3\nenv: {kwargs.g: 1, kwargs: {}}\nenv.kwargs: {a.b: 2}"
    )
    actor = values["optim"]["actor"]
    assert (actor["lr"], actor["clip"], values["eval"]["episodes"]) == (0.25, 2, 3)
    assert values["env"]["kwargs"] == {"g": 1, "a.b": 2}


def test_a_defaults_list_keeps_its_order(from_file):
    for order, members in (("_self_, preset/sac-redq", 10), ("preset/sac-redq, _self_", 3)):
        assert from_file(f"defaults: [{order}]\ncritic.members: 3")["critic"]["members"] == members


def test_no_argument_is_dropped():
    assert (
        settings("eval.episodes=1", "eval={episodes:2}", "eval.episodes=3")["eval"]["episodes"] == 3
    )
    assert settings("env.kwargs={a:1}", "env.kwargs={b:2}")["env"]["kwargs"] == {"a": 1, "b": 2}
    for argv in (("--config", "a", "--config", "b"), ("--config-path", "configs")):
        with pytest.raises(InputError, match="one file of settings"):
            settings(*argv)


@dataclasses.dataclass
class Phase:
    steps: int = 1


def test_a_typo_in_a_list_of_groups_is_refused():
    class Mine(SACSettings):
        phases: list[Phase] = []

    with pytest.raises(InputError, match="phases=5.*Unexpected"):
        settings("phases=[{step:5}]", kind=as_dataclass(Mine))
