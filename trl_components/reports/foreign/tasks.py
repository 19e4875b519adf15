"""The environment of a run whose files do not name it."""

import re
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import gymnasium as gym

from trl_components.errors import InputError
from trl_components.reports.foreign.logs import SEED, Log

_LIKE_AN_ID = re.compile(r"[A-Z]\w*-v\d")


def with_envs(
    logs: list[Log], root: Path, others: Collection[str], given: Collection[str]
) -> list[Log]:
    """The `logs` found under `root`, each with an environment.

    Args:
        others: the environments that the report's runs name.
        given: those that the user names.
    """
    # A Monitor has only the part of `module:Name-v0` that Gymnasium registers.
    spelled = {env.rpartition(":")[2]: env for env in (*others, *given) if env}
    known = [*spelled, *gym.registry]
    envs = [log.env or _named_by(_place(log, root), known) for log in logs]
    unnamed = [log for log, env in zip(logs, envs, strict=True) if env is None]
    assumed = _assume(unnamed, root, others, given) if unnamed else ""
    return [
        replace(log, env=spelled.get(env, env) if env else assumed)
        for log, env in zip(logs, envs, strict=True)
    ]


def _place(log: Log, root: Path) -> Path:
    return (log.file or log.path).relative_to(root.parent)


def _named_by(place: Path, known: Collection[str]) -> str | None:
    """The longest, since one id may hold another. A folder has - for the / of a namespace."""
    text = place.as_posix().replace("/", "-")
    pattern = r"(?<![^\W_]){}(?![^\W_])"
    found = [x for x in known if re.search(pattern.format(re.escape(x.replace("/", "-"))), text)]
    return max(found, key=len, default=None)


def _assume(logs: list[Log], root: Path, others: Collection[str], given: Collection[str]) -> str:
    if len(set(given)) == 1:
        return next(iter(given))
    places = [_place(log, root) for log in logs]
    if given or len(others) > 1:
        cause = f"it could be {' or '.join(given or others)}"
    elif any(_LIKE_AN_ID.search(str(place)) for place in places):
        cause = "its path seems to name one that no other run has"
    elif len({SEED.sub("", str(place.parent)) for place in places}) > 1:
        cause = f"the folders under {root} may be of several"
    else:
        if env := next(iter(others), ""):
            message = f"{logs[0].path} names no environment, and is taken to be of {env}."
            warnings.warn(f"{message} So is any like it. --env ID says which.", stacklevel=1)
        return env
    raise InputError(
        f"{logs[0].path} names no environment, and {cause}. Pass --env ID. For several, repeat "
        "that and put the id in each run's path, or give a CSV file a column env."
    )
