"""Calling a policy, with its state and its further outputs."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from trl_components.collectors.acting.recurrence import Memory, carried_keys, root_state_keys
from trl_components.errors import InputError
from trl_components.graphs.internals import has_hooks
from trl_components.modules import norms
from trl_components.modules.actors import act, written_keys
from trl_components.spaces import IS_INIT, Key
from trl_components.tensordicts import moved

Call = Callable[[dict[Key, Tensor]], Tensor]
"""From the observations' entries to the actions."""


def check_policy(policy: object) -> None:
    if policy is not None and not (isinstance(policy, nn.Module) and hasattr(policy, "in_keys")):
        raise InputError(
            "The policy must be a TensorDictModule, or None for random actions. Wrap a plain "
            "network or function: TensorDictModule(net, ['observation'], ['action'])."
        )


class PolicyCaller:
    """`policy` may be None. With a `device` that is not the policy's, a copy acts there."""

    def __init__(
        self,
        policy: Any,
        *,
        explore: bool,
        count: int = 1,
        device: torch.device | str | None = None,
        policy_keys: Sequence[Key] = (),
        action_key: Key = "action",
        wrap_call: Callable[[Call], Call] | None = None,
    ) -> None:
        check_policy(policy)
        self._explore, self._action_key = explore, action_key
        self._source = self._policy = policy
        if policy is not None:
            is_elsewhere = (
                device is not None and _device_of(policy) != torch.empty(0, device=device).device
            )
            self._policy = copy.deepcopy(policy).to(device) if is_elsewhere else policy
            self._call = self._plain_call = _direct_call(self._policy, explore, action_key)
        self._wrap_call = None if policy is None or self._policy is not policy else wrap_call
        remembers = policy is not None and (
            IS_INIT in (*policy.in_keys, *policy_keys)
            or carried_keys(policy)
            or root_state_keys(policy)
        )
        self.memory = Memory(policy, count) if remembers else None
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
        if self._wrap_call is not None:
            self._call = self._wrap_call(self._plain_call)
        mode = ExplorationType.RANDOM if self._explore else ExplorationType.DETERMINISTIC
        is_greedy = self._policy is not None and not self._explore
        held = self._policy.modules() if is_greedy else self._statistics
        with contextlib.ExitStack() as self._held, torch.no_grad(), set_exploration_type(mode):
            if held:
                self._held.enter_context(norms.in_eval_mode(held))
            if self.memory is not None:  # Or a cell could take the environments for a sequence.
                self._held.enter_context(set_recurrent_mode(False))
            yield

    def _hold_statistics(self, inputs: dict[Key, Tensor]) -> None:
        # Twice the rows, since a norm may refuse a batch of one.
        doubled = {key: torch.cat([value, value]) for key, value in inputs.items()}
        policy, key = self._policy, self._action_key
        self._statistics = norms.find_statistics(policy, lambda: act(policy, doubled, False, key))
        self._held.enter_context(norms.in_eval_mode(self._statistics))

    @property
    def own_outputs(self) -> list[Key]:
        """Those of the policy's keys that depend on the action that it chose."""
        state = self.memory.keys if self.memory else []
        return [k for k in self._policy_keys if k not in state and k != IS_INIT and k[0] != "next"]

    def call(self, inputs: dict[Key, Tensor]) -> tuple[Tensor, TensorDictBase | None]:
        """The policy's action, and all that it wrote if more is needed."""
        if not (self._on_cpu and next(iter(inputs.values())).is_cpu):
            inputs = {key: moved(value, self._device) for key, value in inputs.items()}
        if self.memory is not None:  # What a policy predicts never replaces what is observed.
            inputs = {**self.memory.inputs(self._device), **inputs}
        try:
            if self._statistics is None:
                self._hold_statistics(inputs)
            if self.memory is None and not self._policy_keys:
                return self._call(inputs), None
            outputs = self._policy(TensorDict(inputs, next(iter(inputs.values())).shape[:1]))
            return outputs[self._action_key if self._action_key in outputs else "action"], outputs
        except KeyError as error:
            raise InputError(self._mismatch(list(inputs))) from error

    def _mismatch(self, given: list[Key]) -> str:
        reads, writes = self._policy.in_keys, written_keys(self._policy)
        if state := [
            key for key in carried_keys(self._policy) if key in reads and key not in given
        ]:
            return (
                f"Nothing says what the policy's state {state} is at the first step. Give one of "
                "its modules a method make_tensordict_primer(), as TorchRL's GRUModule has."
            )
        return (
            f"The policy reads {reads} and writes {writes}. It is given {given}, and must write "
            f"{self._action_key!r}."
        )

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


def _device_of(policy: nn.Module | None) -> torch.device:
    tensors = itertools.chain(policy.parameters(), policy.buffers()) if policy is not None else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _direct_call(policy: Any, explore: bool, action_key: Key) -> Call:
    """The cheapest call that gives what `policy(tensordict)["action"]` would."""
    is_plain = type(policy) is TensorDictModule and not has_hooks(policy)
    if is_plain and isinstance(policy.module, nn.Sequential):
        positional = policy._kwargs is None and policy.method is None and not policy.method_kwargs
        if positional and policy.out_keys_source == ["action"] and len(policy.in_keys) == 1:
            module, key = policy.module, policy.in_keys[0]
            return lambda inputs: module(inputs[key])
    return lambda inputs: act(policy, inputs, explore, action_key)
