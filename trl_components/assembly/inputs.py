"""Which entries of the observation each network reads."""

from typing import Literal

from gymnasium import Space
from torchrl.envs import EnvBase

from trl_components.assembly.envs import glimpse
from trl_components.errors import InputError, suggest
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import read_policy
from trl_components.settings import Settings
from trl_components.settings.usage import unnoted
from trl_components.spaces import Entry, Key, observation_entries

Network = Literal["actor", "critic"]

_FOR_CRITICS = ("critic", "privileged_state")
"""What Isaac Lab, mjlab, rsl_rl and MuJoCo Playground call the group that no robot can measure."""


def inputs_of(cfg: Settings, network: Network, space: Space, text_key: str | None) -> list[Key]:
    entries = observation_entries(space, text_key)
    names = getattr(getattr(cfg, network, None), "inputs", None)
    if isinstance(names, list):
        return _named(names, entries, f"{network}.inputs")
    if names == "all":
        return [entry.key for entry in entries]
    if (folder := _trained_in(unnoted(cfg))) is not None:
        stored = _stored(folder, network)
        return [entry.key for entry in entries if stored is None or entry.key in stored]
    hidden = [
        *(_FOR_CRITICS if network == "actor" and names else ()),
        *_of_time_limit(cfg, entries),
    ]
    shown = [entry for entry in entries if not entry.path or entry.path[0] not in hidden]
    return [entry.key for entry in shown or entries]


def _named(names: list[str], entries: list[Entry], setting: str) -> list[Key]:
    def is_in(entry: Entry, name: str) -> bool:
        return f"{entry.name}.".startswith(f"{name}.")

    for name in names:
        if not any(is_in(entry, name) for entry in entries):
            known = [entry.name for entry in entries]
            raise InputError(
                f"{setting} names {name!r}, and the observation's entries are {known}."
                + suggest(name, known)
            )
    return [entry.key for entry in entries if any(is_in(entry, name) for name in names)]


def _trained_in(cfg: Settings) -> str | None:
    """The run whose weights the networks will get."""
    folders = cfg.run_dir if cfg.resume else None, getattr(cfg, "init_from", None)
    return next((x for x in folders if x and RunFolder(x).policy.is_file()), None)


def _stored(folder: str, network: Network) -> list[Key] | None:
    """None if the policy's file does not say. Its networks then read everything."""
    part = read_policy(folder)["interface" if network == "actor" else "critics"]
    return (part or {}).get("inputs")


def _of_time_limit(cfg: Settings, entries: list[Entry]) -> list[str]:
    """`max_episode_steps` cuts a TorchRL environment by a `StepCounter`, which shows its count."""
    if "max_episode_steps" not in cfg.env.kwargs or all(x.key != "step_count" for x in entries):
        return []
    with glimpse(cfg) as env:
        return ["step_count"] if isinstance(env, EnvBase) else []
