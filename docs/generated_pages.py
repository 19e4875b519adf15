"""MkDocs hooks for the pages that are made from other files: the front page and the reference."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import trl_components

ROOT = Path(__file__).parents[1]
INTERFACE = (ROOT / "tests/public_interface.txt").read_text()


def public_modules() -> Iterator[tuple[str, str, list[str]]]:
    """The name, the docstring and the public names of each module that has some."""
    for found in pkgutil.iter_modules(trl_components.__path__):
        if found.ispkg or found.name in ("errors", "protocols"):
            module = importlib.import_module(f"trl_components.{found.name}")
            if names := getattr(module, "__all__", None):
                yield found.name, module.__doc__, names


def entry(name: str) -> str:
    """A directive for mkdocstrings, with those members of a class that are public."""
    members = re.findall(rf"^{re.escape(name)}\.(\w+)", INTERFACE, re.MULTILINE)
    options = f"members: {members}, inherited_members: {members}"
    return f"::: trl_components.{name}\n    options: {{{options}}}"


def settings_page(title: str, introduction: str, folder: Path) -> str:
    sections = (
        f"## {file.stem}\n\n```yaml\n{file.read_text()}```"
        for file in sorted(folder.glob("*.yaml"))
    )
    return "\n\n".join([f"# {title}", introduction, *sections])


def reference() -> dict[str, str]:
    pages = {
        "settings": settings_page(
            "All settings",
            "A recipe has the settings under its own name, and those of the sections that its "
            "`defaults` line names. `trl-components RECIPE --help` prints the merged values.",
            ROOT / "configs",
        ),
        "presets": settings_page(
            "Presets", "`sac-fast` is what `sac preset=fast` sets.", ROOT / "configs/preset"
        ),
    }
    for module, text, names in public_modules():
        entries = (entry(f"{module}.{name}") for name in names)
        pages[f"trl_components.{module}"] = "\n\n".join([f"# `{module}`", text, *entries])
    return {f"reference/{name}.md": text for name, text in pages.items()}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = reference()
    config.nav.append({"Reference": list(pages)})
    for name, source in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")):
        pages[name] = (ROOT / source).read_text().replace("](docs/", "](")
    pages["index.md"] = pages["index.md"].replace("](CHANGELOG.md", "](changelog.md")
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files
