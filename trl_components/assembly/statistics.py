"""Where a run's running statistics start from, and which of them its collector fits."""

from pathlib import Path

import numpy as np
from torch import nn

from trl_components.assembly.init_from import init_from
from trl_components.assembly.source_wrappers import (
    check_action_wrappers,
    check_wrappers,
    shaping_wrappers,
)
from trl_components.collectors import GymCollector
from trl_components.data import ReplayBuffer
from trl_components.data.mixing import ROWS_AT_ONCE
from trl_components.datasets.runs import replay_statistics
from trl_components.envs.statistics.records import (
    Statistics,
    check_alike,
    in_words,
    is_partial,
    layers_of,
    names_of,
    scaled_kinds,
)
from trl_components.errors import InputError
from trl_components.graphs.internals import tree_leaves
from trl_components.modules.encoders.normalizer import normalizers_in
from trl_components.protocols import Learnt
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import read_policy, stored_statistics
from trl_components.settings import Settings
from trl_components.settings.base import Layer
from trl_components.settings.usage import unnoted
from trl_components.tensordicts import nested, path_of
from trl_components.training.convention import separate_weights_in

_SETTINGS: dict[Learnt, str] = {
    "observations": "normalize=true",
    "rewards": "normalize_rewards=std",
}


def fit_normalizers(collector: GymCollector, *networks: nn.Module) -> None:
    """From now on the collector fits those in `networks` that read its observations."""
    keys = {entry.key for entry in collector.entries}
    copies = [pair for network in networks for pair in separate_weights_in(network)]
    found = normalizers_in(*collector.normalizers, *networks, copies=copies)
    collector.normalizers = [x for x in found if set(x.in_keys) <= keys]


def fit_to_logged(collector: GymCollector, logged: ReplayBuffer) -> None:
    """Only the normalisers that have seen nothing.

    Trained networks would act differently at once if their statistics jumped to the data's.
    """
    for normalizer in [x for x in collector.normalizers if not x.is_fitted]:
        columns = {tuple(path): x for path, x in logged.storage.state_dict()["columns"]}
        observed = {path: columns[path] for path in map(path_of, normalizer.in_keys)}
        for rows in nested(observed, [len(logged)]).split(ROWS_AT_ONCE):
            normalizer.update(rows)


def scaled_in_source(cfg: Settings, source: str, collector: GymCollector) -> list[Learnt]:
    """What the environment scales, and so has to be read from `source` as that run scaled it."""
    ours, theirs, scaled = collector.carried.now, _of_source(source), list[Learnt]()
    is_run = RunFolder(Path(source).expanduser()).config.is_file()
    compares, is_new = is_run and cfg.has_env, not cfg.has_checkpoint
    # A run that resumes goes on as it was. Its rewards first meet the data's when it goes online.
    is_unmixed = is_new or not RunFolder(cfg.run_dir or "").steps_at(None)
    if compares and is_new:
        check_action_wrappers(cfg, source)
    for kind, setting in _SETTINGS.items():
        here, there = names_of(ours, kind), names_of(theirs, kind)
        is_alike = bool(here) and here == there
        scaled += [kind] * is_alike
        if kind == "rewards" and not cfg.total_steps:  # An offline run never mixes rewards.
            continue
        is_raw_there = kind in scaled_kinds(theirs) and not is_alike
        # A file, or a run that kept no record, is taken to have any fixed scaling of this run's.
        is_known = is_raw_there or (is_run and not is_partial(theirs))
        differs = kind in scaled_kinds(ours) or (here and is_known) or (there and not is_raw_there)
        if differs and not is_alike:
            raise InputError(
                f"The environment scales its {kind} by {in_words(here)}, and data.source={source} "
                f"has the statistics of {in_words(there)}, so logged {kind} and new ones would be "
                f"in different units. Use the same normalisers, or {setting} in their place."
            )
        if compares and (is_unmixed if kind == "rewards" else is_new):
            check_wrappers(cfg, source, kind, [*theirs, *ours], theirs if is_raw_there else [])
    return scaled


def wrappers_of_source(source: str) -> list[Layer]:
    """Those that give an environment the observations and the actions of that run's raw steps."""
    theirs = _of_source(source)
    return shaping_wrappers(source, theirs, "observations" in scaled_kinds(theirs))


def take_statistics(cfg: Settings, collector: GymCollector) -> None:
    """The environments go on from those of `init_from`, or else of the run in `data.source`."""
    ours, folder, source = collector.carried.now, init_from(cfg), unnoted(cfg).data.source
    logged = _of_source(source) if ours and source else []
    trained = None if folder is None else stored_statistics(read_policy(folder))
    if trained is not None:
        check_alike(trained, ours, f"init_from={folder}", "this environment")
    if (
        folder
        and source
        and trained
        and logged
        and not _scale_the_same(folder, trained, source, logged)
    ):
        raise InputError(
            f"init_from={folder} and data.source={source} scaled their observations by different "
            "statistics, so the networks would misread the data. With normalize=true in place of "
            "the environment's normaliser, runs keep raw data."
        )
    for statistics in (logged, trained):
        if ours and statistics:
            collector.go_on_from(statistics)


def _of_source(source: str) -> Statistics:
    path = Path(source).expanduser()
    return replay_statistics(path) if RunFolder(path).config.is_file() else []


def _scale_the_same(folder: str, trained: Statistics, source: str, logged: Statistics) -> bool:
    """A run's policy can read its own replay, also if it is a best one with earlier statistics."""
    theirs, ours = (
        [tree_leaves(layer["values"]) for layer in layers_of(x, "observations")]
        for x in (trained, logged)
    )
    is_equal = len(theirs) == len(ours) and all(
        all(map(np.array_equal, *pair)) for pair in zip(theirs, ours, strict=True)
    )
    return not theirs or is_equal or Path(folder).expanduser().samefile(Path(source).expanduser())
