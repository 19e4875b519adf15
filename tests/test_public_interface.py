"""The public interface, pinned so that each change to it shows in review.

After changing it, run `python tests/test_public_interface.py > tests/public_interface.txt`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import trl_components
from trl_components import cli, errors
from trl_components.settings.loading import load_settings
from trl_components.settings.sources import presets

HERE = Path(__file__).parent
# Builders and loaders make these, so their constructors are not public.
MADE_BY_THE_LIBRARY = {"Recipe", "Policy", "Episode", "Evaluation"}
# Members that only the library's other parts call.
BETWEEN_OUR_PARTS = {
    *("check_filled", "head", "observe", "redraw", "redraws", "relabel"),
    *("describe", "from_description", "images", "packed", "task_weights"),
    *("get_extra_state", "set_extra_state", "standardize"),
    *(
        "drawn_outputs",
        *("check_bounded", "check_size", "never_empty"),
        "place",
        "random_slots",
        "tensors",
        "in_place",
        "actors_own",
        "followers",
        "one_percent_of",
        "online_params",
        "per_member",
        "value_gradients",
    ),
    *("keys", "label", "parameters", "completed", "imports", "has_checkpoint", "entries", "scale"),
    *("frames_at", "round_frames", "total_frames", "updates_by", "warmup_frames"),
}


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name not in ("self", "cls")]))


def describe(path, value):
    if not inspect.isclass(value):
        return [path + signature(value) if inspect.isfunction(value) else path]
    is_made = value.__name__ in MADE_BY_THE_LIBRARY or path.startswith(("settings", "protocols"))
    lines = [path if is_made else path + signature(value.__init__)]
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("trl_components")]
    has_fields = dataclasses.is_dataclass(value) and not path.startswith("settings")
    fields = {field.name for field in dataclasses.fields(value)} if has_fields else set()
    for name in sorted(fields | {name for cls in ours for name in vars(cls)}):
        member = getattr(value, name, None)
        if name.startswith("_") or name in BETWEEN_OUR_PARTS - fields:
            continue
        if name in fields or isinstance(member, property):
            lines.append(f"{path}.{name}")
        elif inspect.isroutine(member):
            lines.append(f"{path}.{name}{signature(member)}")
    return lines


def setting_values(settings, prefix=""):
    for name, value in settings.items():
        if isinstance(value, dict) and name != "kwargs":
            yield from setting_values(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def loaded(recipe, **overrides):
    cfg = load_settings(cli.find_recipe(recipe).settings, overrides)
    return dict(setting_values(dataclasses.asdict(cfg)))


def values_and_errors():
    """Each recipe's defaults, what each preset changes, and what the exceptions derive from."""
    lines, defaults = [], {}
    for recipe in cli.RECIPES:
        usual = loaded(recipe)
        for name, value in usual.items():
            defaults.setdefault(f"{name}={value!r}", []).append(recipe)
        for preset in presets(recipe):
            changed = {k: v for k, v in loaded(recipe, preset=preset).items() if v != usual[k]}
            del changed["preset"]
            lines.append(f"values {recipe} {preset} {dict(sorted(changed.items()))}")
    lines += [f"default {text}: {listed(recipes)}" for text, recipes in sorted(defaults.items())]
    for name in errors.__all__:
        bases = [cls.__name__ for cls in getattr(errors, name).__mro__[1:-3]]
        lines.append(f"error {name}: {' '.join(bases)}")
    return lines


def listed(recipes):
    return "all" if recipes == [*cli.RECIPES] else " ".join(recipes)


def interface():
    lines = describe("load_policy", trl_components.load_policy)
    for package in pkgutil.iter_modules(trl_components.__path__):
        if package.ispkg or package.name == "protocols":
            module = importlib.import_module(f"trl_components.{package.name}")
            for name in getattr(module, "__all__", ()):
                lines += describe(f"{package.name}.{name}", getattr(module, name))
    for command in cli.TOOLS:
        options = [a.option_strings[-1:] or [a.dest] for a in cli._parser(command)._actions]
        lines += [f"command {command} {option}" for (option,) in options if option != "--help"]
    settings = {}
    for recipe in cli.RECIPES:
        lines += [f"preset {recipe} {name}" for name in presets(recipe)]
        for name in loaded(recipe):
            settings.setdefault(name, []).append(recipe)
    lines += [f"setting {name}: {listed(recipes)}" for name, recipes in sorted(settings.items())]
    return lines + values_and_errors()


def test_the_interface_is_the_pinned_one():
    assert interface() == (HERE / "public_interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
