"""Whether another run's steps went through the same wrappers as this run's will."""

import sys
from pathlib import Path

import gymnasium as gym

from trl_components.envs.statistics.records import Statistics, names_of
from trl_components.errors import InputError
from trl_components.protocols import Learnt
from trl_components.runs.files.folder import RunFolder
from trl_components.settings import Settings
from trl_components.settings.base import Layer, name_and_arguments
from trl_components.settings.usage import values_of

Wrappers = list[tuple[str, Layer]]

_PASS_ON = (gym.ActionWrapper, gym.wrappers.TimeLimit, gym.wrappers.RecordEpisodeStatistics)
_LEAVE_ALONE = {
    "observations": (*_PASS_ON, gym.RewardWrapper, gym.wrappers.NormalizeReward),
    "rewards": (*_PASS_ON, gym.ObservationWrapper),
}


def check_wrappers(
    cfg: Settings, source: str, kind: Learnt, known: Statistics, undone: Statistics
) -> None:
    """Refuse the run `source` if its observations or its rewards may be in other units.

    Args:
        known: both runs' normalisers, which are compared elsewhere.
        undone: the source's, if its steps are read as they were before those.
    """
    theirs = _listed(RunFolder(Path(source).expanduser()).read_config().get("env", {}))
    ours = _listed(values_of(cfg.env))
    how = ""
    if undone:
        innermost = names_of(undone, kind)[-1]
        place = next((i for i, (name, _) in enumerate(theirs) if name.endswith(innermost)), 0)
        theirs, outer, how = theirs[:place], theirs[place:], f", read from before {innermost},"
        if kind == "observations" and all(x["values"] or x["scalings"] == {} for x in undone):
            ours = [x for x in ours if x in theirs or x not in outer]  # They changed nothing.
    normalizers = tuple(x["name"] for x in known if x["values"] is not None)
    theirs, ours = (
        [x for x in each if not x[0].endswith(normalizers) and _may_change(x[0], kind)]
        for each in (theirs, ours)
    )
    if theirs != ours:
        raise InputError(
            f"The {kind} of data.source={source}{how} come from {_in_words(theirs)}, and this "
            f"run's from {_in_words(ours)}. They could be in different units. Give this run the "
            "same env.wrappers as that one, and any others in eval.env.wrappers. To use the steps "
            "as they are, write them out with the dataset command."
        )


def _listed(env: Layer) -> Wrappers:
    pairs = map(name_and_arguments, env.get("wrappers", []))
    return [(name.replace(":", "."), arguments) for name, arguments in pairs]


def _may_change(name: str, kind: Learnt) -> bool:
    """A module that only the other run names is not imported, since that would run it."""
    module, _, attribute = name.rpartition(".")
    wrapper = getattr(sys.modules.get(module), attribute, None)
    return not (isinstance(wrapper, type) and issubclass(wrapper, _LEAVE_ALONE[kind]))


def _in_words(wrappers: Wrappers) -> str:
    names = (f"{name} with {arguments}" if arguments else name for name, arguments in wrappers)
    return " and then ".join(names) or "the environment itself"
