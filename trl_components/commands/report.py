"""`report`: tables and curves over seeds and tasks."""

import argparse
from pathlib import Path
from typing import Any

from trl_components.errors import InputError
from trl_components.reports import compare, write_report
from trl_components.settings.spelling import as_declared
from trl_components.yaml_files import read_yaml


def run(options: argparse.Namespace) -> None:
    labels = dict(map(_label, options.label))
    if len(labels) < len(options.label):
        raise InputError("Each label can have one path. Put its runs, or links, in one folder.")
    references = options.references and as_declared(read_yaml(options.references), Any, "")
    chosen = {
        "metric": options.metric,
        "x": options.x,
        "ignore": options.ignore,
        "envs": options.env,
    }
    report = compare(options.run_dir, labels=labels, references=references, **chosen)
    print(write_report(report, options.out))
    print(f"\nWrote the report to {options.out}.")


def _label(text: str) -> tuple[str, str]:
    """Both the name and the path may hold an equals sign."""
    for place in (place for place, letter in enumerate(text) if letter == "=" and place):
        if text[place + 1 :] and Path(text[place + 1 :]).expanduser().exists():
            return text[:place], text[place + 1 :]
    raise InputError(f"--label {text} should be NAME=PATH, with a folder or a file that exists.")
