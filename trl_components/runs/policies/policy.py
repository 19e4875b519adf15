"""Saved policies."""

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from torch import Tensor, nn

from trl_components import protocols
from trl_components.actions import masks
from trl_components.actions.choices import Choices
from trl_components.actions.space import ActionSpace
from trl_components.collectors.acting.actions import ActionSource, stack_observations
from trl_components.collectors.acting.recurrence import Memory, carried_keys
from trl_components.envs.edge import Edge, Wanted
from trl_components.envs.statistics.records import (
    Carried,
    Statistics,
    as_arrays,
    carried_by,
    carry,
    layers_of,
    scalings_of,
)
from trl_components.errors import InputError
from trl_components.modules.actors import act
from trl_components.modules.critics import CriticList
from trl_components.modules.description import build_network, stock_layers
from trl_components.modules.encoders.base import text_use
from trl_components.modules.encoders.normalizer import normalizers_in
from trl_components.modules.encoders.scaling import FixedScalings
from trl_components.modules.encoders.sentences import vocabulary_from
from trl_components.modules.packnet import weights_of
from trl_components.modules.q_network import action_values, gives_values
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import from_first_checkpoint, load_stored_policy
from trl_components.runs.policies.saving import Tree, interface_of
from trl_components.runs.policies.trials import check_trial
from trl_components.spaces import ACTION_MASK, Entry, Key, space_from_json
from trl_components.tensordicts import path_of
from trl_components.text import Vocabulary


class Policy(TensorDictModuleBase):
    """A trained actor. As a TensorDictModule it is deterministic. `load_policy` makes one."""

    def __init__(
        self,
        actor: nn.Module,
        task: int,
        interface: Tree | None,
        load_critics: Callable[[], tuple[nn.Module | None, float]],
        statistics: Statistics | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.actor: Any = actor.eval().requires_grad_(False)
        carried = carried_keys(cast("protocols.Actor", actor))
        self.in_keys: list[Key] = list(actor.in_keys)  # type: ignore[arg-type]
        self.out_keys = ["action", *(("next", *path_of(key)) for key in carried)]
        self._memory: Memory | None = None
        self._load_critics, interface = load_critics, interface or {}
        self.text_key: str | None = interface.get("text_key")
        own, words = text_use(actor).vocabulary, interface.get("vocabulary")
        self.vocabulary: Vocabulary = own or (vocabulary_from(words) if words else Vocabulary())
        self._has_info_mask = interface.get("has_info_mask", False)
        self._statistics = statistics or []
        self.observation_statistics = [
            layer["values"] for layer in layers_of(self._statistics, "observations")
        ]
        """What each of the environment's observation normalisers had learnt, outermost first."""
        if statistics is not None:
            for module in (actor, self):
                carry(module, Carried(statistics, is_final=True))
        for normalizer in normalizers_in(actor):
            normalizer.frozen = True
        stored = [interface.get(name) for name in ("observation_space", "action_space")]
        found: list[Any] = [each and space_from_json(each) for each in stored]
        self.observation_space, self.action_space = found

    @functools.cached_property
    def _edge(self) -> Edge:
        """It reads the actor's inputs alone."""
        return self._edge_for(self.in_keys)

    def _edge_for(self, keys: Sequence[Key] | None) -> Edge:
        if self.observation_space is None:
            raise InputError(
                "This run did not store its spaces, so call the policy on a TensorDict."
            )
        return Edge(self.observation_space, self.action_space, Wanted(self.text_key), keys)

    @functools.cached_property
    def _actions(self) -> ActionSpace:
        return ActionSpace(self.action_space)

    @property
    def entries(self) -> list[Entry]:
        return self._edge.entries + (
            [masks.mask_entry(self._actions)] if self._has_info_mask else []
        )

    @functools.cached_property
    def _critics(self) -> tuple[nn.Module | None, float]:
        return self._load_critics()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if len(self.out_keys) == 1:
            return tensordict.set("action", act(self.actor, tensordict, explore=False))
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return tensordict.update(self.actor(tensordict.copy()).select(*self.out_keys))

    def raw_scalings(self) -> FixedScalings:
        """What takes observations from before the environment's normalisers to the actor's."""
        return FixedScalings(scalings_of(self._statistics, self._edge_for(None).entries))

    @functools.cached_property
    def _from_raw(self) -> Callable[[dict[Key, Tensor]], dict[Key, Tensor]]:
        return self.raw_scalings().forward

    def reset(self, rows: Sequence[int] | np.ndarray | Tensor | None = None) -> None:
        """Forget the episode. Of a batch, `rows` picks some, by their numbers or by a flag each."""
        if rows is None or self._memory is None:
            self._memory = None
        elif chosen := _chosen_rows(rows, self._memory.count):
            self._memory.reset(chosen)

    def act(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        raw: bool = False,
    ) -> Any:
        """Take an observation as the run's outermost wrapper gave it, and return its action.

        Only the entries that the actor reads are needed. If that is one, its array will do.
        With `raw`, take it as it was before the environment's normalisers, and apply those here.
        A batch, as a list of observations or as a vector environment gives it, gets actions as such
        an environment takes them. With `deterministic=False` the actor samples, from torch's
        generator. `action_mask` is for an environment that gives its mask in info. A policy with
        memory keeps its state from call to call, until `reset()`.
        """
        arrays, count = self._read(self._edge, observation, raw)
        arrays |= self._mask(action_mask, count)
        source = ActionSource(
            self.actor, self.action_space, explore=not deterministic, count=count or 1
        )
        source.memory = self._memory = self._memory or source.memory
        if self._memory is not None and self._memory.count != (count or 1):
            raise InputError(
                f"The policy remembers {self._memory.count} episodes, and is given {count or 1} "
                "observations. Call reset() first."
            )
        with source.acting():
            actions = source.choose(arrays, count or 1)[0]
        if count is not None:
            return self._actions.to_env(actions)
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        return int(actions[0]) if is_discrete else self._actions.to_env(np.array(actions[0]))

    def _mask(self, given: object, count: int | None) -> dict[Key, np.ndarray]:
        if given is None:
            if self._has_info_mask:
                warnings.warn(
                    "This policy was trained with masks, and may choose an illegal action without "
                    "one. Pass action_mask=info['action_mask'].",
                    stacklevel=3,
                )
            return {}
        if not self._actions.sizes:
            raise InputError("Only discrete actions have a mask.")
        if isinstance(given, tuple) and self._actions.is_one_choice:  # It has no parts.
            given = list(given)
        rows = [given] if count is None else masks.rows_of(given, count)
        flags = np.array([masks.read_mask(self._actions, row) for row in rows])
        if not masks.allows_an_action(self._actions, {ACTION_MASK: torch.from_numpy(flags)}, 1):
            raise InputError("action_mask allows no action.")
        return {ACTION_MASK: flags}

    @torch.no_grad()
    def q_values(
        self, observation: Any, action: Any = None, *, action_mask: Any = None, raw: bool = False
    ) -> np.ndarray:
        """The values that the run learnt, in the units of the environment's rewards.

        If actions are one choice, there is one for each action, or that of `action`. Of several
        critics it is the lowest. Otherwise there is one for each critic, of `action` or by default
        of the policy's own. For a batch of observations, a batch axis comes first. `action_mask`
        and `raw` are as for `act`.
        """
        if len(self.out_keys) > 1:
            raise InputError(
                "With memory, a value depends on a whole history, not one observation."
            )
        critics, scale = self._critics
        keys = [
            *getattr(critics, "in_keys", ()),
            *(() if critics is not None and action is not None else self.in_keys),
        ]
        arrays, count = self._read(self._edge_for(keys), observation, raw)
        if action is None and not self._actions.is_one_choice:
            arrays |= self._mask(action_mask, count)
        batch = TensorDict({key: torch.from_numpy(x) for key, x in arrays.items()}, [count or 1])
        chosen = None if action is None else self._checked(action, count)
        if self._actions.is_one_choice:
            values = self._values_of_options(batch, critics, chosen)
        elif critics is not None:
            values = _values(critics, batch, self(batch)["action"] if chosen is None else chosen)
        else:
            raise InputError("No critics are stored with this policy.")
        return (values if count is not None else values[0]).numpy() / scale

    def _values_of_options(
        self, batch: TensorDictBase, critics: nn.Module | None, chosen: Tensor | None
    ) -> Tensor:
        choices = Choices(self.action_space)
        if critics is not None:
            every = choices.action(torch.arange(choices.options).expand(len(batch), -1)[..., None])
            values = torch.stack([_values(critics, batch, x).amin(1) for x in every.unbind(1)], 1)
        elif gives_values(self.actor):
            values = action_values(self.actor, batch)
        else:
            raise InputError(
                "This policy has no critics, and its actor gives no values. Give the actor a "
                "method q_values, as QActor has, or let it write action_value."
            )
        return values if chosen is None else values.gather(1, choices.chosen_in(chosen))[:, 0]

    def _checked(self, action: Any, count: int | None) -> Tensor:
        space, batch = self._actions, () if count is None else (count,)
        try:
            is_shaped = space.is_nested or np.shape(action) == (*batch, *space.shape)
            actions = space.from_env(action, batch).reshape(count or 1, *space.shape)
            space.fit(actions.numpy())
        except ValueError:
            is_shaped = False
        if not is_shaped:
            raise InputError(f"Each observation needs one action of {space.space}, not {action!r}.")
        return actions

    def _read(
        self, edge: Edge, observation: Any, raw: bool
    ) -> tuple[dict[Key, np.ndarray], int | None]:
        """The entries with a batch axis, and its length, which is None for one observation."""
        first, *others = edge.entries
        if not others and isinstance(observation, np.ndarray | Tensor):  # That one entry alone.
            observation = _placed([first], [observation])
        try:
            singles = _unbatched(observation, edge.entries)
            rows = [edge.read(each) for each in ([observation] if singles is None else singles)]
            if not rows:
                raise ValueError("The batch is empty.")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"The policy takes one observation of {self.observation_space}, or a batch of "
                f"them, and reads {[x.name for x in edge.entries]}. {error}"
            ) from error
        arrays = stack_observations(edge.entries, rows, self.vocabulary)
        if raw:
            scaled = self._from_raw({key: torch.from_numpy(x) for key, x in arrays.items()})
            arrays = {key: x.numpy() for key, x in scaled.items()}
        return arrays, None if singles is None else len(rows)


def _values(critics: nn.Module, batch: TensorDictBase, action: Tensor) -> Tensor:
    """[batch, members]"""
    return critics.values(batch, action.float(), critics.members).T  # type: ignore[operator]


def _chosen_rows(rows: Sequence[int] | np.ndarray | Tensor, count: int) -> list[int]:
    """Zeros and ones, one for each row, are flags, unless they could as well be row numbers."""
    given = np.ravel(rows.cpu() if isinstance(rows, Tensor) else rows)
    values, is_whole = given.tolist(), given.dtype.kind in "iu"
    are_flags = len(values) == count and set(values) <= {0, 1}
    are_numbers = not values or (is_whole and all(-count <= x < count for x in values))
    repeats = len(set(values)) < len(values)
    if are_flags and are_numbers and not repeats:
        raise InputError(
            f"{values} could be a flag for each of the {count} episodes, or their numbers. Give "
            "flags as booleans, and call reset() without rows for all."
        )
    if are_flags:
        return np.flatnonzero(given).tolist()
    if not are_numbers or (repeats and set(values) <= {0, 1}):
        raise InputError(
            f"The policy remembers {count} episodes. reset takes a flag for each, or the numbers "
            f"of some, not {values}."
        )
    return [x % count for x in values]


def _placed(entries: list[Entry], values: Sequence[object]) -> Any:
    """An observation that has each value at its entry's path."""
    root: dict = {}
    for entry, value in zip(entries, values, strict=True):
        *groups, name = (None, *entry.path)
        functools.reduce(lambda x, group: x.setdefault(group, {}), groups, root)[name] = value
    return root[None]


def _unbatched(observation: Any, entries: list[Entry]) -> list[Any] | None:
    """The observations of a batch, or None if this is a single one."""

    def is_single(candidate: Any, axes: int = 0) -> bool:
        try:
            found = [functools.reduce(operator.getitem, x.path, candidate) for x in entries]
            shapes = [() if entry.kind == "text" else entry.space.shape for entry in entries]
            return all(
                np.ndim(x) == len(shape) + axes for x, shape in zip(found, shapes, strict=True)
            )
        except (KeyError, IndexError, TypeError, ValueError):
            return False

    if is_single(observation):
        return None
    if isinstance(observation, list) and all(map(is_single, observation)):
        return observation
    if not is_single(observation, axes=1):
        return None  # Reading it will say what is wrong.
    columns = [functools.reduce(operator.getitem, x.path, observation) for x in entries]
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(f"Its entries have the lengths {sorted(lengths)}.")
    return [_placed(entries, row) for row in zip(*columns, strict=True)]


def load_policy(
    run_dir: str | Path,
    task: int | None = None,
    *,
    step: int | str | None = None,
    actor: nn.Module | None = None,
    critics: nn.Module | Sequence[nn.Module] | None = None,
) -> Policy:
    """The run's policy, on the CPU, with its normaliser and vocabulary.

    Nothing is unpickled, and no module that the folder names is imported.

    Args:
        task: for a run over a sequence of tasks, which one, from 0. The default is the last.
        step: the snapshot that was taken at this step, or "update-N" for one from before the first
            step. The default is the latest policy.
        actor, critics: for networks that are not the library's, modules built as the recipe built
            them. They are given the stored weights. Only `q_values` needs the critics.
    """
    stored = read_policy(run_dir, step)
    if actor is None and stored["actor"] is None:
        raise InputError(
            f"The policy in {run_dir} is not one of the library's networks, so it cannot be "
            "rebuilt. Build the module as the recipe did, and pass it as actor=."
        )
    actor = build_network(stored["actor"]) if actor is None else actor.cpu()
    fill(actor, weights_of(stored["weights"], task), stored["layers"], f"The policy in {run_dir}")
    last, interface = stored["weights"]["count"] - 1, stored["interface"]
    if interface is None and (interface := interface_of(actor)) and stored.get("in_checkpoint"):
        interface["vocabulary"] = from_first_checkpoint(RunFolder(run_dir), None)[1]
    if task not in (None, last):
        stored = {**stored, "critics": None, "in_checkpoint": False}
    load = functools.partial(_load_critics, run_dir, stored, critics)
    if (own := text_use(actor).vocabulary) and interface and interface["vocabulary"]:
        own.load_state_dict(interface["vocabulary"])
    if stored.get("trial"):
        space = space_from_json(interface["action_space"])
        check_trial(stored["trial"], actor, space, f"The policy in {run_dir}")
    statistics = stored_statistics(stored, task)
    # A copy, so that the caller's module stays trainable, and can be loaded into again.
    policy = Policy(
        copy.deepcopy(actor), last if task is None else task, interface, load, statistics
    )
    if statistics or (statistics is not None and carried_by(actor)):
        carry(actor, Carried(statistics))
    return policy


def stored_statistics(policy: Tree, task: int | None = None) -> Statistics | None:
    """Those of the environment's normalisers, or None if the run did not know its environment."""
    each = policy["statistics"]
    own = each[-1 if task is None else min(task, len(each) - 1)]
    if own is None and each[-1] and layers_of(each[-1], "observations"):
        warnings.warn(
            f"An earlier release trained task {task}, and did not keep its observation statistics. "
            "The last task's stand in for them, so the policy may act worse than it did.",
            stacklevel=3,
        )
    return as_arrays(each[-1] if own is None else own)


def _load_critics(
    run_dir: str | Path, policy: Tree, given: nn.Module | Sequence[nn.Module] | None
) -> tuple[nn.Module | None, float]:
    stored = policy["critics"]
    if policy.get("in_checkpoint"):
        stored = from_first_checkpoint(RunFolder(run_dir), policy["actor"])[0]
    if stored is None or stored["weights"] is None:
        return None, stored["scale"] if stored else 1.0
    if given is None and stored["network"] is None:
        raise InputError(
            f"The critics in {run_dir} are not the library's, so they cannot be rebuilt. Build "
            "them as the recipe did, and pass them to load_policy as critics=."
        )
    critics = CriticList(given) if isinstance(given, Sequence) else given
    critics = build_network(stored["network"]) if critics is None else copy.deepcopy(critics).cpu()
    fill(critics, stored["weights"], stored["layers"], f"The critics in {run_dir}")
    return critics.eval(), stored["scale"]


def fill(module: nn.Module, weights: Tree, layers: list[list[str]] | None, what: str) -> None:
    """Load `weights`, unless `module` has other layers than the network that they come from."""
    found = {place: kind for place, kind in stock_layers(module)}  # noqa: C416
    for place, kind in layers or ():
        if found.get(place, kind) != kind:
            raise InputError(f"{what}: {place} is {kind} there, and {found[place]} here.")
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{what}: the weights do not fit this module. {error}") from error


def read_policy(run_dir: str | Path, step: int | str | None = None) -> Tree:
    folder = RunFolder(run_dir)
    path = folder.policy if step is None else folder.find_snapshot(step)
    if not path.is_file():
        raise InputError(f"There is no saved policy in {run_dir}: {path.name} is missing.")
    return load_stored_policy(path)
