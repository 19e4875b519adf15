"""Whether another run's steps went through the same wrappers as this run's will."""

import sys
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from trl_components.envs.statistics.records import Statistics, names_of
from trl_components.errors import InputError
from trl_components.process import importing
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
_CHANGE_ONLY_BOUNDS = (gym.wrappers.RescaleAction, gym.wrappers.ClipAction)
"""`data.rescale_actions` answers for those."""


def check_wrappers(
    cfg: Settings, source: str, kind: Learnt, known: Statistics, undone: Statistics
) -> None:
    """Refuse the run `source` if its observations or its rewards may be in other units.

    Args:
        known: both runs' normalisers, which are compared elsewhere.
        undone: the source's, if its steps are read as they were before those.
    """
    theirs, ours = _of_both(cfg, source)
    how = ""
    if undone:
        innermost = names_of(undone, kind)[-1]
        place = _place_of(innermost, theirs)
        theirs, outer, how = theirs[:place], theirs[place:], f", read from before {innermost},"
        if kind == "observations" and all(x["values"] or x["scalings"] == {} for x in undone):
            ours = [x for x in ours if x in theirs or x not in outer]  # They changed nothing.
    normalizers = _names_in(known)
    # What a wrapper does depends on whether it lies inside or outside of these.
    in_both = [x for x in names_of(known, kind) if all(_has(each, x) for each in (theirs, ours))]

    def compared(wrappers: Wrappers) -> Iterator[tuple[str, Layer]]:
        for name, arguments in wrappers:
            if name.endswith(tuple(in_both)):
                yield name.rpartition(".")[2], {}
            elif not name.endswith(normalizers) and not _is_a(name, _LEAVE_ALONE[kind]):
                yield name, arguments

    theirs, ours = list(compared(theirs)), list(compared(ours))
    _check_equal(f"The {kind} of data.source={source}{how}", theirs, ours)


def check_action_wrappers(cfg: Settings, source: str) -> None:
    """Refuse the run `source` if its actions had other effects. Those of unknown kinds of wrapper
    are refused by `check_wrappers`.
    """
    theirs, ours = (
        [x for x in each if _is_a(x[0], gym.ActionWrapper) and not _is_a(x[0], _CHANGE_ONLY_BOUNDS)]
        for each in _of_both(cfg, source)
    )
    _check_equal(f"The actions of data.source={source}", theirs, ours)


def shaping_wrappers(source: str, theirs: Statistics, is_undone: bool) -> list[Layer]:
    """The run's `env.wrappers`, without normalisers and those that only change rewards.

    If its observations are read as they were before a normaliser, those outside that go too. It
    imports them all.
    """
    wrappers = _of_run(source)
    end = _place_of(names_of(theirs, "observations")[-1], wrappers) if is_undone else len(wrappers)
    kept = []
    for place, (name, arguments) in enumerate(wrappers):
        importing.announce(name, f"for the wrapper {name} of {source}")
        importing.resolve(name)
        is_idle = name.endswith(_names_in(theirs)) or _is_a(name, gym.RewardWrapper)
        if _is_a(name, gym.ActionWrapper) or (place < end and not is_idle):
            kept.append({"name": name, "kwargs": arguments})
    return kept


def _place_of(normalizer: str, wrappers: Wrappers) -> int:
    """One that is not among them lies in the environment itself."""
    return next((i for i, (name, _) in enumerate(wrappers) if name.endswith(normalizer)), 0)


def _has(wrappers: Wrappers, normalizer: str) -> bool:
    return any(name.endswith(normalizer) for name, _ in wrappers)


def _names_in(statistics: Statistics) -> tuple[str, ...]:
    return tuple(x["name"] for x in statistics if x["values"] is not None)


def _check_equal(what: str, theirs: Wrappers, ours: Wrappers) -> None:
    if theirs != ours:
        raise InputError(
            f"{what} went through {_in_words(theirs)}, and this run's go through "
            f"{_in_words(ours)}. They could be in different units. Give this run the same "
            "env.wrappers as that one, and any others in eval.env.wrappers. To use the steps as "
            "they are, write them out with the dataset command."
        )


def _of_both(cfg: Settings, source: str) -> tuple[Wrappers, Wrappers]:
    return _of_run(source), _listed(values_of(cfg.env))


def _of_run(folder: str) -> Wrappers:
    return _listed(RunFolder(Path(folder).expanduser()).read_config().get("env", {}))


def _listed(env: Layer) -> Wrappers:
    pairs = map(name_and_arguments, env.get("wrappers", []))
    return [(name.replace(":", "."), arguments) for name, arguments in pairs]


def _is_a(name: str, kinds: type | tuple[type, ...]) -> bool:
    """A module that only the other run names is not imported, since that would run it."""
    module, _, attribute = name.rpartition(".")
    wrapper = getattr(sys.modules.get(module), attribute, None)
    return isinstance(wrapper, type) and issubclass(wrapper, kinds)


def _in_words(wrappers: Wrappers) -> str:
    names = (f"{name} with {arguments}" if arguments else name for name, arguments in wrappers)
    return " and then ".join(names) or "no wrapper that changes them"
