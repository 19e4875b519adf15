"""Where settings come from: the library's files, which Hydra composes, and the user's."""

import contextlib
import copy
import functools
import importlib.resources
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from trl_components.errors import InputError, suggest
from trl_components.settings.base import Layer

CONFIGS = Path(str(importlib.resources.files("trl_components.configs")))


@contextlib.contextmanager
def own_hydra(job_name: str = "settings") -> Iterator[None]:
    """Hydra over the library's files. A user's own Hydra application may be running around it."""
    outer = GlobalHydra.instance()
    GlobalHydra.set_instance(GlobalHydra.__new__(GlobalHydra))
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONFIGS), job_name, version_base="1.3"):
            yield
    finally:
        GlobalHydra.set_instance(outer)


def packaged(*names: str) -> Layer:
    """The library's files of these names, as one defaults list."""
    return copy.deepcopy(_composed(names))


@functools.cache
def _composed(names: tuple[str, ...]) -> Any:
    ConfigStore.instance().store("trl_components_list", {"defaults": [*names, "_self_"]})
    with own_hydra():
        return OmegaConf.to_container(hydra.compose("trl_components_list"))


def is_packaged(name: object) -> bool:
    return isinstance(name, str) and (CONFIGS / f"{name}.yaml").is_file()


def presets(recipe: str) -> list[str]:
    files = sorted((CONFIGS / "preset").glob(f"{recipe}-*.yaml"))
    return [file.stem.removeprefix(f"{recipe}-") for file in files]


def preset(recipe: str, name: str) -> Layer:
    known = presets(recipe)
    if name not in known:
        raise InputError(
            f"{recipe} has no preset {name!r}.{suggest(name, known)} "
            f"Its presets: {', '.join(known) or 'none'}."
        )
    return packaged(f"preset/{recipe}-{name}")
