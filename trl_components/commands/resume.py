"""`resume`: continue or extend a run."""

import argparse
import shlex

from trl_components.commands.catalog import recipe_of
from trl_components.errors import InputError
from trl_components.runs.files.folder import RunFolder
from trl_components.settings.loading import literal


def run(options: argparse.Namespace) -> None:
    for override in options.overrides:
        if override.lstrip("+").partition("=")[0] in ("run_dir", "resume"):
            raise InputError(f"resume continues a run in its own folder. Leave out {override}.")
    config = RunFolder(options.run_dir).read_settings()
    recipe = recipe_of(options.run_dir, config)
    if recipe is None:
        raise InputError(
            f"This run was made by your own recipe, so only that can continue it:\n"
            f"  python {config['script']} run_dir={shlex.quote(str(options.run_dir))} resume=true"
        )
    recipe([*options.overrides, f"run_dir='{literal(str(options.run_dir))}'", "resume=true"])
