"""Saved policies."""

from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from trl_components.collectors.acting import ActionSource, stack_observations, text_settings
from trl_components.errors import InputError
from trl_components.modules.description import build_actor, describe_actor
from trl_components.runs.files import load_tree, save_tree
from trl_components.runs.folder import RunFolder
from trl_components.runs.transfer import weights_of


class Policy(TensorDictModuleBase):
    """A trained actor that is always deterministic. `load_policy` makes one."""

    def __init__(self, actor: Any, task: int = 0) -> None:
        super().__init__()
        self.task = task
        self.actor = actor.eval().requires_grad_(False)
        self.in_keys, self.out_keys = actor.in_keys, actor.out_keys
        self.observation_space = actor.encoder.observation_space
        self.action_space = actor.action_space
        _, self._vocabulary = text_settings(actor, None, None)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("action", self.actor.choose(tensordict))

    def act(self, observation: Any) -> Any:
        """Take one raw Gymnasium observation, and return what `env.step` takes."""
        entries = self.actor.encoder.entries
        try:
            arrays = [entry.read(observation) for entry in entries]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"act() takes one observation of {self.observation_space}. ({error!r})"
            ) from error
        source = ActionSource(self.actor, self.action_space, explore=False)
        with source.acting():
            action = source.from_policy(stack_observations(entries, [arrays], self._vocabulary), 1)
        return (
            int(action[0]) if action.ndim == 1 and action.dtype.kind == "i" else np.array(action[0])
        )


def save_policy(path: Path, actor: nn.Module, weights: dict[str, Any] | None = None) -> None:
    """`weights` are those of several tasks, as `weights_of` reads them. By default, the actor's."""
    weights = weights or {"shared": {}, "owners": {}, "own": [actor.state_dict()], "count": 1}
    save_tree(path, {"actor": describe_actor(actor), "weights": weights})


def load_policy(run_dir: str | Path, task: int | None = None) -> Policy:
    """The run's deterministic policy, on the CPU, with its normaliser and vocabulary.

    Nothing is unpickled, and no module that the folder names is imported.

    Args:
        task: for a run over a sequence of tasks, which one, from 0. The default is the last.
    """
    stored = _read(run_dir)
    if stored["actor"] is None:
        raise InputError(
            f"The policy in {run_dir} is not one of the library's networks, so it cannot be "
            "rebuilt. Build the module, and call trl_components.runs.load_weights(run_dir, module)."
        )
    actor = build_actor(stored["actor"])
    actor.load_state_dict(weights_of(stored["weights"], task))
    return Policy(actor, stored["weights"]["count"] - 1 if task is None else task)


def load_weights(run_dir: str | Path, module: nn.Module, task: int | None = None) -> None:
    """Load the run's policy into `module`, which is built as the recipe built its actor."""
    try:
        module.load_state_dict(weights_of(_read(run_dir)["weights"], task))
    except RuntimeError as error:
        raise InputError(f"The policy in {run_dir} does not fit this module. {error}") from error


def _read(run_dir: str | Path) -> dict[str, Any]:
    path = RunFolder(run_dir).policy
    if not path.is_file():
        raise InputError(f"There is no saved policy in {run_dir}: {path.name} is missing.")
    return load_tree(path)
