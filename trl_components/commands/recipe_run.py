"""The `Run` that settings describe."""

import contextlib
import dataclasses
import itertools
import math
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_components.actions.masks import is_mask
from trl_components.assembly.envs import briefly, env_maker, spaces_of
from trl_components.assembly.init_from import take_rest
from trl_components.assembly.playing import schedule_of, scorer
from trl_components.assembly.statistics import fit_normalizers, fit_to_logged, take_statistics
from trl_components.collectors import GymCollector
from trl_components.commands import launch
from trl_components.commands.origins import record_late_imports, record_origins
from trl_components.commands.unapplied import Unapplied
from trl_components.data import MixedBuffer
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.envs.statistics.records import check_alike
from trl_components.envs.statistics.undeclared import check_declared
from trl_components.errors import InputError, brief
from trl_components.modules import ImageEncoder, ObservationEncoder
from trl_components.modules.encoders.base import share_text
from trl_components.process import distributed, working_folder
from trl_components.process.seeding import preserved_random_state
from trl_components.runs import Run
from trl_components.runs.files.folder import flatten
from trl_components.settings import Settings
from trl_components.settings.loading import default_values
from trl_components.settings.usage import values_of
from trl_components.spaces import same_spaces
from trl_components.training import roles_of


def open_run(cfg: Settings, *, stages: int = 1) -> Run:
    """The `Run` that the settings describe. Nothing is written until its parts are tracked."""
    if schedule_of(cfg).total_updates == 0:
        warnings.warn(
            f"total_steps={cfg.total_steps} leaves no update after warmup_steps="
            f"{cfg.warmup_steps}, so the policy will be untrained.",
            stacklevel=2,
        )
    run, seconds = _RecipeRun(cfg, stages), cfg.max_seconds
    if seconds is not None:
        run.stop_when(lambda run: run.seconds >= seconds, f"max_seconds={seconds:g}")
    for name, goal in (("return", cfg.eval.stop_return), ("success", cfg.eval.stop_success)):
        if goal is not None:
            run.stop_when(_reaches(f"eval_{name}", goal), f"eval.stop_{name}={goal:g}")
    return run


def _reaches(metric: str, goal: float) -> Callable[[Run], bool]:
    def condition(run: Run) -> bool:
        if "eval_return" in run.latest and metric not in run.latest:
            run.save()
            raise InputError("eval.stop_success needs is_success or success in the info of a step.")
        return run.latest.get(metric, -math.inf) >= goal

    return condition


class _RecipeRun(Run):
    """It also applies and records the settings, and keeps the user's script."""

    def __init__(self, cfg: Settings, stages: int) -> None:
        self._cfg, self._launch = cfg, launch.current.get()
        script = self._launch.script if self._launch else None
        self._script = None if script is None or script.is_ours else script
        self._unapplied, self._is_new = Unapplied(cfg), False
        super().__init__(
            cfg.run_dir or distributed.on_first(lambda: _new_folder(cfg)),
            schedule_of(cfg),
            resume=cfg.resume,
            config=self._settings(),
            free_settings=("script", *cfg.free_on_resume),
            eval_every=cfg.eval.every,
            log_every=cfg.log.every,
            checkpoint_every=cfg.checkpoint.every,
            keep_checkpoints=cfg.checkpoint.keep,
            snapshot_every=cfg.checkpoint.policy_every,
            logger=cfg.log.logger,
            project=cfg.log.project,
            stages=stages,
        )
        self._folder.is_new = not cfg.run_dir

    def _settings(self) -> dict[str, Any]:
        script = {"script": self._script.path.name} if self._script else {}
        config = {"recipe": self._cfg.recipe, **script, **values_of(self._cfg)}
        # Without these two, the file can start another run, and the folder can move.
        del config["run_dir"], config["resume"]
        return config

    def _check_config(self, stored: dict[str, Any]) -> None:
        # A run from before a setting existed ran with its default.
        usual, now, before = map(flatten, (default_values(type(self._cfg)), self._config, stored))
        added = {name: usual.get(name) for name in now if name not in before}
        added = {name: value for name, value in added.items() if ".kwargs." not in name}
        # The digest says whether the data is the same. Pre-training may grow until steps follow.
        free = ["data.source"] * bool(before.get("data.source") and now.get("data.source"))
        if self._stored is not None and not self._stored["parts"].get("collector", {}).get(
            "frames"
        ):
            free.append("data.updates")
        # config.yaml lacks the settings that the recipe never read, whose defaults may be new.
        read = flatten(self._folder.read_config()) if self._folder.config.exists() else now
        free += [name for name in now.keys() - read.keys() if now[name] == usual.get(name)]
        kept = {name: now[name] for name in free if name in now}
        super()._check_config({**added, **before, **kept, "recipe": self._cfg.recipe})

    def _prepare(self, is_new: bool) -> None:
        cfg, parts, self._is_new = self._cfg, self._parts, self._is_new or is_new
        self._has_own_score = parts.score is not None and parts.task_weights is None
        if parts.collector is not None:
            share_text(parts.policy, parts.collector.text_key, parts.collector.vocabulary)
        if not cfg.has_env:
            for group in (cfg.env, cfg.eval, cfg.eval.env):  # Kept for `eval --env`.
                dataclasses.replace(group)
        elif parts.score is None:
            parts.score = scorer(cfg)
            self._try_evaluation_env(is_new)
        if is_new:
            take_rest(cfg, parts)
        if isinstance(parts.collector, GymCollector):
            self._follow_statistics(parts.collector, is_new)
        if self._launch is not None and not self._recorder.is_open:
            has_image = any(isinstance(x, ImageEncoder) for x in parts.learner.loss.modules())
            self._unapplied.check_start(has_image, is_new)

    def _follow_statistics(self, collector: GymCollector, is_new: bool) -> None:
        if is_new:
            take_statistics(self._cfg, collector)
        fit_normalizers(collector, self._parts.policy, self._parts.learner.loss)
        for replay in (x for x in self._parts.others.values() if isinstance(x, MixedBuffer)):
            fit_to_logged(collector, replay.logged)

    def _try_evaluation_env(self, is_new: bool) -> None:
        """Whatever is wrong with it shows now, and not after training."""
        played, collector = self._cfg.for_evaluation(), self._parts.collector
        with preserved_random_state(), briefly(env_maker(played)) as env:
            found, normalizers = spaces_of(env), Normalizers(env).statistics()
            if is_new and not played.env.single_instance:  # A robot must not move for this.
                check_declared(env)
        is_changed = any(x not in (None, {}) for x in values_of(self._cfg.eval.env).values())
        if collector is not None and is_changed:
            trained = collector.observation_space, collector.action_space
            if not same_spaces(found, trained):
                raise InputError(f"eval.env has the spaces {found}, and training has {trained}.")
        if isinstance(collector, GymCollector):
            check_alike(collector.carried.now, normalizers, "Training", "eval.env")

    def _write_description(self) -> None:
        record_origins(self._cfg, self._script, self._folder, self._is_new)
        self._folder.write_config(self._unapplied.recorded(self._config))
        if self._script is not None:
            self._script.store(self._folder, self._has_own_score)
        if not self._cfg.has_env and (collector := self._parts.collector) is not None:
            print(
                "There is no env.id, so nothing is evaluated. Observations are "
                f"{brief(collector.observation_space, 200)}, and actions {collector.action_space}."
            )
        self._name_unread_entries()
        for encoder in self._parts.policy.modules():
            if isinstance(encoder, ObservationEncoder):
                first, *others = encoder.entries
                if others or first.kind != "vector" or len(first.space.shape) > 1:
                    print(*encoder.explain(), sep="\n")

    def _name_unread_entries(self) -> None:
        parts = self._parts
        entries = [x for x in getattr(parts.collector, "entries", ()) if not is_mask(x.key)]
        unread = [x for x in entries if x.key not in parts.policy.in_keys]  # type: ignore[operator]
        critics = getattr(roles_of(parts.learner.loss).critics, "in_keys", ())
        for_critics = [x for x in unread if x.key in critics]
        if for_critics:
            print(f"Only the critics read {', '.join(x.name for x in for_critics)}.")
        if idle := [x.name for x in unread if x not in for_critics]:
            print(f"Neither the policy nor the critics read {', '.join(idle)}.")

    def finish(self, **results: Any) -> dict[str, Any]:
        if distributed.rank() == 0:
            record_late_imports(self._folder)
        summary = super().finish(**results)
        if self._launch is not None:
            self._launch.at_end = self._unapplied.check_end if self._is_new else None
            self._launch.summary = {**summary, "run_dir": str(self.path)}
        return summary


def _new_folder(cfg: Settings) -> Path:
    env = re.sub(r"[^\w.-]", "_", cfg.env.id or Path(cfg.data.source or "").stem)
    name = f"{cfg.recipe}-{env}-seed{cfg.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = working_folder.start() / "runs" / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)  # Taking it now keeps two launches apart.
            break
    return path
