"""The public interface may grow, but nothing in public_interface.txt may go or change.

After adding to it, run `python tests/test_public_interface.py > tests/public_interface.txt`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import trl_components
from trl_components import cli
from trl_components.assembly.loading import load_settings, presets

# Builders and loaders make these, so their constructors are not public.
MADE_BY_THE_LIBRARY = {"Run", "Policy", "Episode", "Evaluation"}
# Members that only the library's other parts call.
BETWEEN_OUR_PARTS = {
    *("check_filled", "head", "observe", "relabel"),
    *("describe", "from_description", "images", "packed", "task_weights"),
    *("get_extra_state", "set_extra_state", "standardize"),
    *("one_percent_of", "online_params", "per_member", "value_gradients"),
    *("keys", "label", "parameters"),
}


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name not in ("self", "cls")]))


def describe(path, value):
    if not inspect.isclass(value):
        return [path + signature(value)]
    if path.endswith("Settings"):
        return [path]
    lines = [path if value.__name__ in MADE_BY_THE_LIBRARY else path + signature(value.__init__)]
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("trl_components")]
    fields = (
        {f.name for f in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    )
    for name in sorted(fields | {name for cls in ours for name in vars(cls)}):
        member = getattr(value, name, None)
        if name.startswith("_") or name in BETWEEN_OUR_PARTS:
            continue
        if name in fields or isinstance(member, property):
            lines.append(f"{path}.{name}")
        elif inspect.isroutine(member):
            lines.append(f"{path}.{name}{signature(member)}")
    return lines


def setting_names(settings, prefix=""):
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from setting_names(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def interface():
    lines = describe("load_policy", trl_components.load_policy)
    for package in pkgutil.iter_modules(trl_components.__path__):
        if package.ispkg:
            module = importlib.import_module(f"trl_components.{package.name}")
            for name in getattr(module, "__all__", ()):
                lines += describe(f"{package.name}.{name}", getattr(module, name))
    for command in cli._TOOLS:
        options = [a.option_strings[-1:] or [a.dest] for a in cli._parser(command)._actions]
        lines += [f"command {command} {option}" for (option,) in options if option != "--help"]
    settings = {}
    for recipe in cli.RECIPES:
        lines += [f"preset {recipe} {name}" for name in presets(recipe)]
        cfg = load_settings(cli._recipe(recipe).main.settings, {})
        for name in setting_names(cfg):
            settings.setdefault(name, []).append(recipe)
    for name, recipes in sorted(settings.items()):
        lines.append(f"setting {name}: {'all' if recipes == [*cli.RECIPES] else ' '.join(recipes)}")
    return lines


def test_the_interface_is_the_pinned_one():
    assert interface() == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
