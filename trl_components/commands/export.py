"""`export`: a run's policy as a file that runs without this library."""

import argparse

from trl_components.commands.catalog import recipe_of
from trl_components.commands.reopening import stored_policy
from trl_components.runs import export_policy
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import read_policy
from trl_components.settings.base import name_and_arguments
from trl_components.settings.loading import stored_settings
from trl_components.settings.outside import announce_imports


def run(options: argparse.Namespace) -> None:
    folder, recipe, cfg = RunFolder(options.run_dir), None, None
    path = options.out or options.run_dir / "policy.pt2"
    if read_policy(options.run_dir, options.step)["actor"] is None:
        recipe = recipe_of(options.run_dir, config := folder.read_settings())
        cfg = stored_settings(recipe.settings, config, {}) if recipe else None
    if cfg is not None:
        announce_imports(cfg)
    inputs = export_policy(stored_policy(options, recipe, cfg), path, raw=not options.as_wrapped)
    is_onnx = path.suffix.lower() == ".onnx"
    user = "Its inputs are" if is_onnx else "torch.export.load(path).module() takes, in this order"
    print(f"Wrote {path}. {user}:", *inputs, sep="\n  ")
    config = folder.read_config() if folder.config.exists() else {}
    if wrappers := config.get("env", {}).get("wrappers"):
        names = ", ".join(name_and_arguments(x)[0] for x in wrappers)
        print(f"It gives actions as they were before env.wrappers ({names}) could change them.")
