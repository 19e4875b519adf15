"""The files of a run folder, and who may write them."""

import json
import re
from pathlib import Path
from typing import Any

import filelock
import yaml

from trl_components.errors import InputError
from trl_components.runs.files import FORMAT_VERSION, check_version, write_text


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.curve = self.path / "curve.png"
        self.summary = self.path / "summary.json"
        self.policy = self.path / "policy.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self._lock: filelock.BaseFileLock | None = None

    def claim(self, resume: bool) -> None:
        """Become the folder's only writer. The claim ends with the process, however that ends."""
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
        own = (self.config, self.metrics, self.curve, self.summary, self.policy, self.checkpoints)
        found = [path.name for path in own if path.exists()]
        if found and not (resume and self.config.exists()):
            self.release()
            raise InputError(
                f"{self.path} already holds a run ({', '.join(found)}). Choose another run_dir, "
                "or continue that run with resume=true."
            )

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def write_config(self, config: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, **config}
        write_text(
            self.config, yaml.dump(stored, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        )

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise InputError(f"{self.config} is not valid YAML: {error}") from error
        version = config.pop("format_version", None) if isinstance(config, dict) else None
        check_version(version, self.config)
        return config

    def write_summary(self, summary: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, **summary}
        write_text(self.summary, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")

    def read_summary(self) -> dict[str, Any] | None:
        """None while the run is unfinished."""
        if not self.summary.exists():
            return None
        try:
            summary = json.loads(self.summary.read_bytes())
        except ValueError as error:
            raise InputError(f"{self.summary} is not valid JSON: {error}") from error
        check_version(summary.get("format_version"), self.summary)
        return summary


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as "1e5", which readers of YAML 1.2 would take for a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d._]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
