"""The files of a run folder, and who may write them."""

import itertools
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_components.errors import InputError
from trl_components.runs.files.formats import FORMAT_VERSION, check_version, write_text
from trl_components.yaml_files import dump_yaml, plain, read_yaml

if TYPE_CHECKING:
    from filelock import BaseFileLock


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()  # An environment may change folder.
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.curve = self.path / "curve.png"
        self.summary = self.path / "summary.json"
        self.policy = self.path / "policy.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.snapshots = self.path / "snapshots"
        self.source = self.path / "source"
        self.origins = self.path / "origins.json"
        self._lock: BaseFileLock | None = None
        self.is_new = False
        """Whether the folder was made for this run."""

    def snapshot(self, count: int, unit: str = "step") -> Path:
        """Before the first environment step, the unit is "update"."""
        return self.snapshots / f"{unit}-{count:010d}.safetensors"

    def snapshots_at(self, unit: str = "step") -> list[int]:
        return sorted(int(x.stem.split("-")[1]) for x in self.snapshots.glob(f"{unit}-*"))

    def find_snapshot(self, name: int | str) -> Path:
        """By its step, or as "update-N". In a run with only those, N is enough."""
        steps, updates = self.snapshots_at(), self.snapshots_at("update")
        known = {str(x): self.snapshot(x) for x in steps}
        known |= {f"update-{x}": self.snapshot(x, "update") for x in updates}
        if path := known.get(str(name)) or (None if steps else known.get(f"update-{name}")):
            return path
        listed = f"It has [{', '.join(known)}]."
        hint = listed if known else "checkpoint.policy_every makes a run take some."
        raise InputError(f"{self.path} has no snapshot at step {name}. {hint}")

    def steps_at(self, snapshot: int | str | None) -> int:
        """The environment steps behind that snapshot, or else behind the newest checkpoint."""
        file = self.newest_checkpoint() if snapshot is None else self.find_snapshot(snapshot)
        return int(file.stem.split("-")[1]) if file and file.stem.startswith("step-") else 0

    def holds(self, path: Path) -> bool:
        """Whether `path` is one of the run's own files, or lies in one of its folders."""
        own = [self.config, self.metrics, self.curve, self.summary, self.policy]
        own += [self.checkpoints, self.snapshots, self.source, self.origins]
        return any(path.resolve().is_relative_to(each.resolve()) for each in own)

    def newest_checkpoint(self) -> Path | None:
        """That of the first process."""
        return max(self.checkpoints.glob(f"step-*-update-{'[0-9]' * 10}.safetensors"), default=None)

    def claim(self, resume: bool) -> None:
        """Become the folder's only writer. The claim ends with the process, however that ends."""
        import filelock  # It imports asyncio, which is slow, and --help claims nothing.

        self.is_new = self.is_new or not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(self.path / ".lock", timeout=0)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Stop it, or choose another run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as the run folder: {error}.") from error
        self._claimed = self._identity()
        try:
            if not (resume and self.config.exists()):
                self.check_unused()
        except InputError:
            self.release()
            raise

    def check_unused(self) -> None:
        own = (self.config, self.metrics, self.curve, self.summary, self.policy, self.checkpoints)
        if found := [path.name for path in own if path.exists()]:
            raise InputError(
                f"{self.path} already holds a run ({', '.join(found)}). Choose another run_dir, "
                "or continue that run with resume=true."
            )

    def _identity(self) -> int | None:
        """The lock's file is held open, so no other file can get its number."""
        try:
            return (self.path / ".lock").stat().st_ino
        except OSError:
            return None

    @property
    def is_lost(self) -> bool:
        """Whether the folder that was claimed has been deleted or moved."""
        return self._lock is not None and self._identity() != self._claimed

    def release(self) -> None:
        """Give up the claim. A folder that was made for it, and is still empty, goes too."""
        if self._lock is not None:
            is_ours = not self.is_lost
            self._lock.release()
            if is_ours and self.is_new and {x.name for x in self.path.glob("*")} <= {".lock"}:
                shutil.rmtree(self.path, ignore_errors=True)

    def set_metrics_aside(self) -> Path | None:
        """Keep the rows of an attempt that saved no checkpoint. Returns where, if it has any."""
        if not self.metrics.exists() or len(self.metrics.read_bytes().splitlines()) < 2:
            return None
        names = (self.path / f"metrics-attempt-{number}.csv" for number in itertools.count(1))
        return self.metrics.rename(next(name for name in names if not name.exists()))

    def write_config(self, config: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, **config}
        write_text(self.config, dump_yaml(stored))

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")
        config = plain(read_yaml(self.config))
        version = config.pop("format_version", None)
        check_version(version, self.config)
        if version == 1:  # It wrote text such as (1, 2) without quotes.
            config = from_first_config(plain(read_yaml(self.config), python=False))
            del config["format_version"]
        return from_second_config(config) if version <= 2 else config

    def action_repeat(self) -> int:
        """A run without that setting held each action for one step."""
        return self.read_config().get("env", {}).get("action_repeat", 1)

    def write_origins(self, origins: dict[str, str]) -> None:
        if origins:
            write_text(self.origins, json.dumps(origins, indent=2) + "\n")
        else:
            self.origins.unlink(missing_ok=True)

    def read_origins(self) -> dict[str, str]:
        try:
            stored = dict(json.loads(self.origins.read_bytes())) if self.origins.exists() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.origins} is damaged: {error}") from error
        return {name: str(origin) for name, origin in stored.items()}

    def version(self) -> int:
        """The format in which the config was written."""
        return plain(read_yaml(self.config))["format_version"]

    def read_settings(self) -> dict[str, Any]:
        """The config of a recipe's run. Defaults must not stand in for a part that was cut off."""
        config = self.read_config()
        log = config.get("log")  # The last of the settings that every recipe has.
        if "recipe" in config and not (isinstance(log, dict) and "project" in log):
            raise InputError(f"{self.config} lacks settings that every run has. Is it cut short?")
        return config

    def write_summary(self, summary: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, **summary}
        write_text(
            self.summary, json.dumps(stored, indent=2, ensure_ascii=False, default=_listed) + "\n"
        )

    def read_summary(self) -> dict[str, Any] | None:
        """None while the run is unfinished."""
        if not self.summary.exists():
            return None
        try:
            summary = json.loads(self.summary.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.summary} is not valid JSON: {error}") from error
        if not isinstance(summary, dict):
            raise InputError(f"{self.summary} is no summary: it should hold names and values.")
        check_version(summary.get("format_version"), self.summary)
        return summary


def _listed(value: Any) -> object:
    """A recipe's results may be tensors or NumPy's numbers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def from_first_config(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 read any `instruction` as token ids, and only arrays of bytes as images."""
    if "text" not in config or "trunk" not in config:
        return config
    images: dict[str, Any] = {} if config["trunk"] == "auto" else {"images": {"entries": []}}
    return {**config, "text": {**config["text"], "float_ids": True}, **images}


def from_second_config(config: dict[str, Any]) -> dict[str, Any]:
    """In format 2 all optimisers counted every update, scalar critics had a support too, and the
    largest importance weight was 1. In format 1, vaml had plain networks and no settings for them.
    """
    if "rollout" in config and "critic" in config and "unit_norm" not in config:
        critic = {"backbone": "plain", "head": "scalar", **config["critic"]}
        layers = {"actor": {"backbone": "plain"}, "unit_norm": False, "min_log_std": -20.0}
        config = {**layers, "normalize_rewards": "none", **config, "critic": critic}
    config, critic, rates = dict(config), plain(config.get("critic")), config.get("lr_schedule")
    if isinstance(rates, dict) and "warmup_updates" in rates:
        config["lr_schedule"] = {"own_steps": False, **rates}
    if isinstance(replay := plain(config.get("replay")), dict) and replay.get("prioritized"):
        is_weighted = replay.get("beta") or replay.get("beta_updates")
        config["replay"] = {"unit_weight": "largest" if is_weighted else "mean", **config["replay"]}
    is_unused = isinstance(critic, dict) and critic.get("head") != "categorical"
    if is_unused and (critic.get("v_min"), critic.get("v_max")) == (-5, 5):
        config["critic"] = {**config["critic"], "v_min": "auto", "v_max": "auto"}
    return config


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = list(value) if isinstance(value, tuple) else value
    return flat
