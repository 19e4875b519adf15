"""Collecting imagined transitions from a dynamics model."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_components.errors import InputError
from trl_components.methods.model_based.termination import OwnRule, Rule, checked_rule
from trl_components.modules import norms
from trl_components.modules.actors import act


class ModelCollector:
    """Rolls a policy out in a model, many rollouts at once and on the model's device.

    A workspace [rollouts, time] has the keys of a real one, and `("collector", "mask")`. The mask
    is off, and the step is all zeros, after a termination and wherever the model's prediction was
    not finite. Our `ReplayBuffer` stores only the steps whose mask is on.

    Args:
        model: a TensorDictModule that writes `observation` and `reward` under `next`.
        policy: it explores.
        terminated: maps observations [N, S] to [N] flags, in torch or in NumPy. None needs a
            model that writes `("next", "terminated")`.
        length: steps in a rollout, or (first, last, start, end) for a length that rises from
            `first` to `last` between those two real steps.
    """

    def __init__(
        self,
        model: Any,
        policy: Any,
        *,
        terminated: OwnRule | None = None,
        length: int | tuple[int, int, int, int] = 1,
    ) -> None:
        if terminated is None and ("next", "terminated") not in model.out_keys:
            raise InputError(
                "Imagined episodes need an end. Pass a `terminated` function, or a model with "
                "learn_termination=True."
            )
        self._schedule = (length, length, 0, 0) if isinstance(length, int) else length
        if min(self._schedule[:2]) < 1:
            raise InputError(f"A rollout needs at least one step, and length is {length}.")
        self.model, self.policy, self._terminated = model, policy, terminated
        self._rule: Rule | None = None
        self._next_id = 0
        self._statistics: list[torch.nn.Module] | None = None

    def length_at(self, step: int) -> int:
        first, last, start, end = self._schedule
        progress = min(1.0, max(0.0, (step - start) / max(1, end - start)))
        return int(first + (last - first) * progress)

    @torch.no_grad()
    def collect(self, starts: TensorDictBase, step: int = 0) -> TensorDict:
        """One rollout from each `observation` in `starts`. `step` counts real steps so far."""
        device = next(self.model.parameters(), starts["observation"]).device
        observation = starts.reshape(-1)["observation"].to(device)
        if self._terminated is not None and self._rule is None:
            self._rule = checked_rule(self._terminated, observation, "terminated")
        count, steps = len(observation), []
        alive = torch.ones(count, dtype=torch.bool, device=device)
        for _ in range(self.length_at(step)):
            acted = TensorDict(observation=observation, batch_size=[count])
            acted["action"] = self._explore(acted)
            predicted = self.model(acted.copy())
            for value in (acted["action"], *predicted["next"].values()):
                alive = alive & value.reshape(count, -1).isfinite().all(-1)
            following = predicted["next", "observation"]
            ended = self._rule(following) if self._rule else predicted["next", "terminated"]
            predicted["next", "terminated"] = ended.reshape(count, 1)
            steps.append(predicted.masked_fill(~alive, 0).set(("collector", "mask"), alive))
            observation, alive = steps[-1]["next", "observation"], alive & ~ended.reshape(count)
        return self._finished(torch.stack(steps, 1))

    def _explore(self, states: TensorDict) -> Tensor:
        if self._statistics is None:
            self._statistics = norms.find_statistics(
                self.policy, lambda: act(self.policy, states, explore=False)
            )
        with norms.in_eval_mode(self._statistics):
            return act(self.policy, states, explore=True)

    def _finished(self, workspace: TensorDict) -> TensorDict:
        mask, ended = workspace["collector", "mask"], workspace["next", "terminated"]
        last = (mask & ~torch.nn.functional.pad(mask[:, 1:], (0, 1))).unsqueeze(-1)
        workspace["next"].update({"truncated": last & ~ended, "done": last})
        ids = self._next_id + torch.arange(len(mask), device=mask.device)
        self._next_id += len(mask)
        return workspace.set(("collector", "traj_ids"), ids[:, None].expand_as(mask))

    def state_dict(self) -> dict[str, Any]:
        return {"next_id": self._next_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next_id = state["next_id"]
