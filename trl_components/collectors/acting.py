"""From observations to actions that an environment accepts."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from trl_components.collectors.memory import Memory, carried_keys
from trl_components.errors import InputError, NonFiniteError
from trl_components.modules import statistics
from trl_components.modules.actors import act
from trl_components.spaces import ACTION_MASK, IS_INIT, Entry, Key, action_bounds
from trl_components.text import Vocabulary


def stack_observations(
    entries: list[Entry], observations: Sequence[list[Any]], vocabulary: Vocabulary
) -> dict[Key, np.ndarray]:
    stacked = {}
    for position, entry in enumerate(entries):
        column = [observation[position] for observation in observations]
        stacked[entry.key] = np.array(
            [vocabulary.encode(text) for text in column] if entry.kind == "text" else column
        )
    return stacked


class Chosen(NamedTuple):
    actions: np.ndarray
    """For the environments."""
    stored: np.ndarray
    outputs: dict[Key, Tensor] | None
    """The policy's further outputs, and the state that it read."""


class ActionSource:
    """Random or policy actions, within the action space and of its dtype."""

    def __init__(
        self,
        policy: Any,
        action_space: Any,
        *,
        explore: bool,
        count: int = 1,
        noise: float = 0.0,
        device: torch.device | str | None = None,
        policy_keys: Sequence[Key] = (),
    ) -> None:
        if not isinstance(action_space, spaces.Box | spaces.Discrete):
            raise InputError(f"Actions must be a Box or Discrete space, not {action_space}.")
        if policy is not None and not hasattr(policy, "in_keys"):
            raise InputError(
                "The policy must be a TensorDictModule. Wrap a plain network: "
                "TensorDictModule(net, ['observation'], ['action'])."
            )
        if noise < 0:
            raise InputError(f"exploration_noise cannot be negative, but it is {noise}.")
        self._space: Any = action_space
        self._discrete = isinstance(action_space, spaces.Discrete)
        self._explore, self._noise = explore, 0.0
        if noise:
            low, high = action_bounds(action_space)
            self._noise = noise * (high - low).numpy() / 2
        self._noisy = bool(noise)
        self._limits = _finite_limits(action_space) if self._space.dtype.kind == "f" else None
        self.generator = np.random.default_rng()
        self._source = self._policy = policy
        if policy is not None:
            moved = (
                device is not None and _device_of(policy) != torch.empty(0, device=device).device
            )
            self._policy = copy.deepcopy(policy).to(device) if moved else policy
            self._call = _direct_call(self._policy, explore)
        carried = carried_keys(policy)
        reads_first = policy is not None and IS_INIT in policy.in_keys
        self.memory = Memory(carried, count) if carried or reads_first else None
        self._policy_keys = list(policy_keys)
        self._statistics: list[nn.Module] | None = None if explore else []

    def sync(self) -> None:
        """Bring the copy of a policy that acts on another device up to date."""
        if self._policy is not self._source:
            self._policy.load_state_dict(self._source.state_dict())

    @contextlib.contextmanager
    def acting(self) -> Iterator[None]:
        """Acting happens inside: no gradients, and no change to running statistics."""
        self.sync()
        self._device = _device_of(self._policy)
        self._on_cpu = self._device.type == "cpu"
        mode = ExplorationType.RANDOM if self._explore else ExplorationType.DETERMINISTIC
        is_greedy = self._policy is not None and not self._explore
        held = self._policy.modules() if is_greedy else self._statistics or ()
        with contextlib.ExitStack() as self._held, torch.no_grad(), set_exploration_type(mode):
            self._held.enter_context(statistics.in_eval_mode(held))
            yield

    def _hold_statistics(self, inputs: dict[Key, Tensor]) -> None:
        # Twice the rows, since a norm may refuse a batch of one.
        doubled = {key: torch.cat([value, value]) for key, value in inputs.items()}
        policy = self._policy
        self._statistics = statistics.find_statistics(policy, lambda: act(policy, doubled, False))
        self._held.enter_context(statistics.in_eval_mode(self._statistics))

    def check_random(self) -> None:
        if not self._discrete and not self._space.is_bounded():
            raise InputError(f"Random actions need finite bounds, and {self._space} has none.")

    def choose(
        self, observations: dict[Key, np.ndarray], count: int, at_random: float = 0.0
    ) -> Chosen:
        """`at_random` is the chance of a random action. A policy with memory sees every step."""
        mask = self._legal(observations, count) if ACTION_MASK in observations else None
        if at_random >= 1 and self.memory is None and not self._policy_keys:
            actions = self._random(count, mask)
            return Chosen(actions, actions, None)
        inputs = {key: torch.from_numpy(value) for key, value in observations.items()}
        if not self._on_cpu:
            inputs = {k: x.to(self._device, non_blocking=True) for k, x in inputs.items()}
        raw, outputs = self.call(inputs)
        given = (raw if raw.is_cpu else raw.cpu()).numpy()
        actions = self._fitted(given, observations, count)
        if at_random:
            rows = self.generator.random(count) < at_random
            actions[rows] = self._random(count, mask)[rows]
        if outputs is None:
            return Chosen(actions, actions, None)
        kept = self.further(outputs, torch.from_numpy(actions))
        # Beside its log-probability, an action must be the one that was drawn, not a clipped one.
        is_own = bool(self.own_outputs) and not self._discrete
        stored = given.reshape(actions.shape).copy() if is_own else actions
        return Chosen(actions, stored, {key: x.to("cpu", copy=True) for key, x in kept.items()})

    @property
    def own_outputs(self) -> list[Key]:
        """Those of the policy's keys that depend on the action that it chose."""
        state = self.memory.keys if self.memory else []
        return [k for k in self._policy_keys if k not in state and k != IS_INIT and k[0] != "next"]

    def call(self, inputs: dict[Key, Tensor]) -> tuple[Tensor, TensorDictBase | None]:
        """The policy's action, and all that it wrote if more is needed."""
        if self.memory is not None:
            inputs = {**inputs, **self.memory.inputs(self._device)}
        try:
            if self._statistics is None:
                self._hold_statistics(inputs)
            if self.memory is None and not self._policy_keys:
                return self._call(inputs), None
            outputs = self._policy(TensorDict(inputs, next(iter(inputs.values())).shape[:1]))
            return outputs["action"], outputs
        except KeyError as error:
            raise InputError(
                f"The policy reads {self._policy.in_keys} and writes {self._policy.out_keys}. "
                f"It is given {list(inputs)}, and must write 'action'."
            ) from error

    def further(self, outputs: TensorDictBase, action: Tensor) -> dict[Key, Tensor]:
        """Carry the state on, and return what is to be stored of this step."""
        step = self.memory.keep(outputs, action) if self.memory is not None else {}
        kept: dict[Key, Tensor] = {key: step[key] for key in (IS_INIT, ("next", IS_INIT)) if step}
        for key in self._policy_keys:
            value = step.get(key, outputs.get(key, None))
            if not isinstance(value, Tensor):
                written = list(outputs.keys(True, True))
                raise InputError(f"policy_keys names {key!r}, and the policy gave {written}.")
            kept[key] = value
        return kept

    def forget(self, index: int) -> None:
        """An episode starts in this environment."""
        if self.memory is not None:
            self.memory.reset([index])

    def _legal(self, observations: dict[Key, np.ndarray], count: int) -> np.ndarray | None:
        mask = observations[ACTION_MASK]
        if not self._discrete or mask.shape != (count, self._space.n):
            return None
        return mask != 0

    def _random(self, count: int, legal: np.ndarray | None) -> np.ndarray:
        space, shape = self._space, (count, *self._space.shape)
        if legal is not None:
            return space.start + (self.generator.random(legal.shape) + legal).argmax(-1)
        if self._discrete:
            return self.generator.integers(space.start, space.start + space.n, count)
        if space.dtype.kind != "f":
            return self.generator.integers(space.low, space.high, shape, space.dtype, endpoint=True)
        return self._fit(self.generator.uniform(space.low, space.high, shape))

    def _fitted(
        self, actions: np.ndarray, observations: dict[Key, np.ndarray], count: int
    ) -> np.ndarray:
        shape = (count, *self._space.shape)
        if actions.shape != shape:
            if actions.size != np.prod(shape):
                raise InputError(f"The policy gave actions of shape {actions.shape}, not {shape}.")
            actions = actions.reshape(shape)
        if self._noisy:
            actions = actions + self._noise * self.generator.standard_normal(shape)
        if count == 1 and self._limits is not None:
            # For one short action, Python checks the bounds in a fraction of NumPy's time.
            values, (low, high) = actions.ravel().tolist(), self._limits
            if all(map(operator.le, low, values)) and all(map(operator.le, values, high)):
                return actions.astype(self._space.dtype)
        if not np.isfinite(actions).all():
            bad = [key for key, value in observations.items() if not np.isfinite(value).all()]
            culprit = f"The observation entry {bad[0]!r}" if bad else "The policy's action"
            raise NonFiniteError(f"{culprit} is not finite")
        return self._checked_choices(actions) if self._discrete else self._fit(actions)

    def _checked_choices(self, actions: np.ndarray) -> np.ndarray:
        first, last = self._space.start, self._space.start + self._space.n - 1
        choices = actions.astype(self._space.dtype)
        if ((choices < first) | (choices > last) | (choices != actions)).any():
            raise InputError(
                f"The policy chose {actions.tolist()}, but actions are the whole numbers "
                f"from {first} to {last}."
            )
        return choices

    def _fit(self, actions: np.ndarray) -> np.ndarray:
        # Cast first: rounding could carry a clipped value past a bound.
        space = self._space
        actions = (
            actions if space.dtype.kind == "f" else np.rint(actions.clip(space.low, space.high))
        )
        return np.minimum(np.maximum(np.asarray(actions, space.dtype), space.low), space.high)


def _finite_limits(space: Any) -> tuple[list[float], list[float]] | None:
    """The bounds of a small `Box` as flat lists, with the largest numbers for infinite ones."""
    if space.low.size > 32:
        return None
    return np.nan_to_num(space.low).ravel().tolist(), np.nan_to_num(space.high).ravel().tolist()


def _device_of(policy: nn.Module | None) -> torch.device:
    tensors = itertools.chain(policy.parameters(), policy.buffers()) if policy is not None else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _direct_call(policy: Any, explore: bool) -> Callable[[dict[Key, Tensor]], Tensor]:
    """The cheapest call that gives what `policy(tensordict)["action"]` would."""
    plain = not (policy._forward_hooks or policy._forward_pre_hooks)
    if plain and type(policy) is TensorDictModule and isinstance(policy.module, nn.Sequential):
        positional = policy._kwargs is None and policy.method is None and not policy.method_kwargs
        if positional and policy.out_keys_source == ["action"] and len(policy.in_keys) == 1:
            module, key = policy.module, policy.in_keys[0]
            return lambda inputs: module(inputs[key])
    return lambda inputs: act(policy, inputs, explore)
