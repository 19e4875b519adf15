"""The script that made a run: keeping it in the run folder, and finding it again."""

import contextvars
import dataclasses
import importlib
import importlib.resources
import importlib.util
import inspect
import json
import shutil
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from trl_components.commands.cells import outline_of_code
from trl_components.errors import InputError
from trl_components.process import working_folder
from trl_components.process.importing import announce_file
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.formats import atomic, write_text
from trl_components.settings import Settings
from trl_components.settings.loading import library_class

SCRIPT_MODULE = "trl_components_script"
"""The name under which a stored run's script is imported, unless it is in a package."""
_ORIGIN = "origin.json"
_PLAYING = ("env_factory", "for_evaluation", "evaluation_options")
_only_importing = contextvars.ContextVar("only_importing", default=False)


@dataclasses.dataclass(frozen=True)
class Script:
    path: Path
    module: str | None
    """Its name inside a package, if it is in one."""
    function: str
    content: bytes | None
    """As it was when it was imported. None for a notebook's cell."""
    code: bytes
    """What tells it from other versions: its content, or an outline of the cell's code."""
    own_env: bool
    """Whether its class of settings makes or plays the environment in a way of its own."""

    @classmethod
    def of(cls, function: Callable[..., object], settings: type[Settings]) -> "Script":
        function = inspect.unwrap(function)
        path, spec = (
            Path(inspect.getfile(function)).absolute(),
            function.__globals__.get("__spec__"),
        )
        module = spec.name if spec is not None and spec.parent else None
        content, usual = path.read_bytes() if path.is_file() else None, library_class(settings)
        own_env = any(getattr(settings, x) is not getattr(usual, x) for x in _PLAYING)
        return cls(
            path, module, function.__name__, content, content or outline_of_code(function), own_env
        )

    @property
    def is_ours(self) -> bool:
        own = Path(str(importlib.resources.files("trl_components.recipes"))) / self.path.name
        return own.is_file() and own.read_bytes() == self.content

    def store(self, folder: RunFolder, own_score: bool) -> None:
        """`own_score` says that the script evaluates in a way of its own."""
        if self.content is None:
            return
        folder.source.mkdir(exist_ok=True)
        with atomic(folder.source / self.path.name) as partial:
            partial.write_bytes(self.content)
        # A copy that resumes its own run is still the script that was copied.
        if self.path.parent.resolve() != folder.source.resolve():
            origin = {
                **{"path": str(self.path), "module": self.module, "function": self.function},
                **{"own_score": own_score, "own_env": self.own_env},
                **_git_state(self.path.parent),
            }
            write_text(folder.source / _ORIGIN, json.dumps(origin, indent=2) + "\n")


def _git_state(directory: Path) -> dict[str, str | bool | None]:
    def git(*arguments: str) -> str | None:
        done = subprocess.run(["git", "-C", directory, *arguments], capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else None

    commit = git("rev-parse", "HEAD") if shutil.which("git") else None
    changes = commit and git("--no-optional-locks", "status", "--porcelain", "-uno")
    return {"git_commit": commit, "git_has_changes": bool(changes) if commit else None}


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a run folder says of the user's script that made it."""

    path: Path
    copy: Path
    module: str | None
    function: str
    own_score: bool
    own_env: bool | None
    """None if the folder does not say."""

    @classmethod
    def read(cls, folder: RunFolder) -> "Origin | None":
        file = folder.source / _ORIGIN
        if not file.is_file():
            return None
        try:
            stored = json.loads(file.read_bytes())
            path, rest = (
                Path(stored["path"]),
                (stored[x] for x in ("module", "function", "own_score")),
            )
            return cls(path, folder.source / path.name, *rest, stored.get("own_env"))  # type: ignore[call-arg]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error!r}).") from error

    def import_recipe(self) -> object:
        """From the script if it is unchanged, and otherwise from the copy that trained the run."""
        has_both = self.path.is_file() and self.copy.is_file()
        file = self.path if self.path.is_file() else self.copy
        if has_both and self.path.read_bytes() != self.copy.read_bytes():
            warnings.warn(
                f"{self.path} has changed since the run. Using {self.copy}.", stacklevel=1
            )
            file = self.copy
        # Either way, it imports its neighbours from where it was run.
        depth = (self.module or "").count(".")
        if depth < len(self.path.parents) and str(self.path.parents[depth]) not in sys.path:
            sys.path.insert(0, str(self.path.parents[depth]))
        name, token = self.module or SCRIPT_MODULE, _only_importing.set(True)
        launched = []
        try:
            announce_file(file, "the script that made this run")
            _execute(file, name)
        except _Launched as stop:
            launched = [stop.recipe]
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if x.filename != __file__ and x.filename[:7] != "<frozen"]
            lines = [*traceback.format_list(own), *traceback.format_exception_only(error)]
            cause = "".join(lines).rstrip()
            raise InputError(f"Cannot import {file}, which made this run:\n{cause}") from error
        finally:
            _only_importing.reset(token)
        working_folder.start_here()  # As in training, if the script changes folder as it loads.
        # The script may hold several recipes, under any names.
        for found in [*launched, *vars(sys.modules[name]).values()]:
            script = inspect.getattr_static(found, "script", None)
            if isinstance(script, Script) and script.function == self.function:
                return found
        return None


def _execute(file: Path, name: str) -> None:
    loaded = sys.modules.get(name)
    if loaded is not None and "." in name and loaded.__file__ == str(file):
        return
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, file))  # type: ignore[arg-type]
    sys.modules[name] = module
    # Not through its loader, which would leave bytecode in the run folder.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))


class _Launched(BaseException):
    def __init__(self, recipe: object) -> None:
        self.recipe = recipe


def stop_if_only_importing(recipe: object) -> None:
    """A script without a `__main__` guard would start training when `eval` imports it."""
    if _only_importing.get():
        raise _Launched(recipe)
