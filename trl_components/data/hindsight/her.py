"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495)."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from trl_components.data.hindsight.base import Hindsight, Relabeled
from trl_components.data.hindsight.goal_motion import check_sparse, differs_by_reward
from trl_components.data.hindsight.goal_rules import RowFunction, goal_method, success_method
from trl_components.data.storage.columns import REWARD, TERMINATED, Columns, Draw
from trl_components.errors import InputError, check_choice
from trl_components.text import UTF8, bytes_as_text

_ACHIEVED, _DESIRED = ("next", "achieved_goal"), ("desired_goal",)
_ACHIEVED_BEFORE = ("achieved_goal",)
_SEARCHES, _TRIES_PER_ROW = 4, 8


class GoalHindsight(Hindsight):
    """Replaces a sample's goal by one that its episode achieved, and judges it again.

    The new reward is the environment's `compute_reward`, given whatever is stored under
    `("next", "info")`. Termination is its `compute_terminated`. A termination that the old goal
    does not explain, such as a fall, stays.

    Args:
        env: a goal environment. It is never stepped.
        strategy: the goal is achieved by this step or a later one, by the episode's last stored
            step, or by any of its steps.
        probability: the share of samples to relabel.
        ends_on_success: for an environment without `compute_terminated`. "auto" goes by the
            successes stored so far.
        keep_reward_difference: add to the new reward whatever `step` paid beyond `compute_reward`,
            such as the cost of a crash. Without it, such a difference is an error.
        moving_share: this share of the samples is replaced by steps that do not start at the goal
            where their episode ends. Up to 32 steps are tried for each, so fewer are replaced
            while such steps are rare. It needs the uniform sampler.
    """

    def __init__(
        self,
        env: Any,
        *,
        strategy: Literal["future", "final", "episode"] = "future",
        probability: float = 0.8,
        ends_on_success: bool | Literal["auto"] = "auto",
        keep_reward_difference: bool = False,
        moving_share: float = 0.0,
    ) -> None:
        check_choice("strategy", strategy, ("future", "final", "episode"))
        check_choice("ends_on_success", ends_on_success, (True, False, "auto"))
        for name, share in {"probability": probability, "moving_share": moving_share}.items():
            if not 0 <= share <= 1:
                raise InputError(f"{name} must lie in [0, 1], not {share}.")
        reward, terminated = (goal_method(env, f"compute_{x}") for x in ("reward", "terminated"))
        if reward is None:
            raise InputError("Hindsight needs the environment's compute_reward, and it has none.")
        self._strategy, self._probability, self._setting = strategy, probability, ends_on_success
        self._moving_share, self.redraws = moving_share, moving_share > 0
        self._reward, success = RowFunction(reward), success_method(env)
        self._terminated = terminated and RowFunction(terminated)
        self._success = success and RowFunction(success)
        self._seen = {"ended": False, "went_on": False}  # What has followed a real success.
        self._keeps_difference = keep_reward_difference
        self._has_tried_terminated, self._rows_on_trial = False, 1_000
        goal = getattr(getattr(env, "observation_space", None), "spaces", {}).get("achieved_goal")
        # Replay holds whole-numbered goals as floats, and the environment gets its own type back.
        is_whole = goal is not None and goal.dtype is not None and goal.dtype.kind in "biu"
        self._dtype = goal.dtype if goal is not None and is_whole else None
        self._must_be_sparse = moving_share > 0 and not (success or is_whole)

    def observe(self, stored: Columns, slots: np.ndarray) -> None:
        needed = [_ACHIEVED, _DESIRED, *[_ACHIEVED_BEFORE] * (self._moving_share > 0)]
        if missing := [path for path in needed if path not in stored.tensors]:
            raise InputError(f"Hindsight needs the entries {missing}, and the data lacks them.")
        (achieved, desired), infos = self._goals(stored, slots), _infos(stored, slots)
        self._try_terminated(achieved, desired, infos)
        if self._must_be_sparse:
            check_sparse(self._reward, achieved, infos)
            self._must_be_sparse = False
        if not self._keeps_difference:
            self._check_rewards(stored, slots, achieved, desired, infos)
        if self._terminated or self._setting is False or self._seen["went_on"]:
            return
        ended = _host(stored, TERMINATED, slots).reshape(-1)
        success = self._succeeds(achieved, desired, infos)
        self._seen["ended"] |= bool((success & ended).any())
        self._seen["went_on"] |= bool((success & ~ended).any()) and self._setting == "auto"
        if not self._success and (unexplained := ended & ~success).any():
            near, far = (self._reward(achieved, desired + shift, infos) for shift in (0, 1e3))
            if (near != far)[unexplained].any():
                raise InputError(
                    "An episode ended, and a dense reward does not show whether it succeeded. Give "
                    "the environment compute_terminated, or set ends_on_success to false."
                )

    def _goals(self, stored: Columns, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        achieved, desired = (_host(stored, path, slots) for path in (_ACHIEVED, _DESIRED))
        return self._typed(achieved), self._typed(desired)

    def _typed(self, goals: np.ndarray) -> np.ndarray:
        return goals if self._dtype is None else goals.astype(self._dtype)

    def _try_terminated(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> None:
        """Gymnasium-Robotics's `GoalEnv` declares the method, and subclasses may not write it."""
        if self._terminated and not self._has_tried_terminated:
            try:
                self._terminated(achieved, desired, infos)
            except NotImplementedError:
                self._terminated = None
            self._has_tried_terminated = True

    def _check_rewards(
        self,
        stored: Columns,
        slots: np.ndarray,
        achieved: np.ndarray,
        desired: np.ndarray,
        infos: np.ndarray,
    ) -> None:
        paid = _host(stored, REWARD, slots).reshape(-1)

        def differs(computed: np.ndarray) -> np.ndarray:
            return np.abs(paid - computed) > 1e-3 * (1 + np.abs(paid))

        if not differs(self._reward(achieved, desired, infos)).any():
            return
        is_odd = differs(computed := self._reward.checked(achieved, desired, infos))
        if (following := ("next", *_DESIRED)) in stored.tensors:
            # A step during which the task drew another goal may have been judged by either.
            is_odd &= (_host(stored, following, slots) == desired).reshape(len(slots), -1).all(1)
        if is_odd.any() and achieved.dtype.kind == "f" and achieved.shape == desired.shape:
            # Rounding to float32 can carry a goal across the threshold of success.
            nudge = 4 * np.spacing(np.maximum(abs(achieved), abs(desired)))
            for sign in (-1, 1):
                moved = achieved + sign * nudge * np.sign(desired - achieved)
                is_odd &= differs(self._reward(moved, desired, infos))
        if not is_odd.any():
            return
        row = is_odd.argmax()
        raise InputError(
            f"A step paid {paid[row]:.4g}, and compute_reward gives {computed[row]:.4g} for it. "
            "Relabelled steps would lose the difference. Set her.keep_reward_difference=true to "
            "keep it, or name what compute_reward reads in her.info_keys. A wrapper that rescales "
            "rewards needs a compute_reward of its own instead."
        )

    def _check_effect(self, paid: np.ndarray, relabelled: np.ndarray) -> None:
        """One reward that differs shows that compute_reward goes by the goal that it is given."""
        self._rows_on_trial -= len(paid)
        if not np.allclose(paid, relabelled, rtol=1e-6, atol=1e-6):
            self._rows_on_trial = 0
        elif self._rows_on_trial <= 0:
            warnings.warn(
                "No new goal has changed a reward. compute_reward must judge by its desired_goal "
                "argument, and not by a distance or a success that info holds for the old goal.",
                stacklevel=1,
            )

    def redraw(self, stored: Columns, slots: np.ndarray, draw: Draw) -> np.ndarray:
        if not self._moving_share:
            return slots
        # In random order, so that batches that are drawn together share a shortage equally.
        lots = draw(len(slots))
        rows = lots.argsort()[: (lots < self._moving_share).sum()]
        for _ in range(_SEARCHES):
            if not len(rows):
                break
            tried = (draw(_TRIES_PER_ROW * len(rows)) * stored.size).astype(np.int64)
            found = tried[self._will_move(stored, tried)][: len(rows)]
            slots[rows[: len(found)]], rows = found, rows[len(found) :]
        return slots

    def _will_move(self, stored: Columns, slots: np.ndarray) -> np.ndarray:
        last = stored.episodes.shift(slots, stored.episodes.extent(slots)[1])
        start, end = _host(stored, _ACHIEVED_BEFORE, slots), _host(stored, _ACHIEVED, last)
        if self._success:
            return self._success(self._typed(start), self._typed(end), np.full(len(slots), {})) == 0
        if self._dtype is not None:
            return (start != end).reshape(len(slots), -1).any(1)
        return differs_by_reward(self._reward, start, end, _infos(stored, slots))

    def relabel(self, stored: Columns, windows: np.ndarray, draw: Draw) -> Relabeled | None:
        rows = np.flatnonzero(draw(len(windows)) < self._probability)
        if not len(rows):
            return None
        if not (self._terminated or self._setting != "auto" or any(self._seen.values())):
            warnings.warn(
                "No episode has succeeded yet, so it is not known whether success ends one. "
                "Until then, hindsight assumes not. Set ends_on_success to say.",
                stacklevel=1,
            )
        windows = windows[rows]
        before, after = stored.episodes.extent(windows[:, 0])
        earliest = {"future": 0, "final": after, "episode": -before}[self._strategy]
        offsets = earliest + (draw(len(rows)) * (after - earliest + 1)).astype(np.int64)
        goals = stored.read(_ACHIEVED, stored.episodes.shift(windows[:, 0], offsets))

        slots = windows.reshape(-1)
        (achieved, old_goals), infos = self._goals(stored, slots), _infos(stored, slots)
        desired = self._typed(goals.cpu().numpy()).repeat(windows.shape[1], axis=0)
        self._try_terminated(achieved, desired, infos)
        terminated = _host(stored, TERMINATED, slots).reshape(-1)
        if (ended := np.flatnonzero(terminated)).size:
            terminated[ended] = ~self._ends(achieved[ended], old_goals[ended], infos[ended])
        terminated |= self._ends(achieved, desired, infos)
        rewards = self._reward(achieved, desired, infos)
        if self._keeps_difference:
            rewards += _host(stored, REWARD, slots).reshape(-1) - self._reward(
                achieved, old_goals, infos
            )
        if self._rows_on_trial > 0:
            self._check_effect(_host(stored, REWARD, slots).reshape(-1), rewards)
        outcome = (rewards, terminated)
        reward, flags = (torch.from_numpy(values).view(windows.shape) for values in outcome)
        return Relabeled(rows, _DESIRED[0], goals, reward, flags)

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        if self._terminated:
            return self._terminated(achieved, desired, infos) != 0
        seen_to = self._seen["ended"] and not self._seen["went_on"]
        if seen_to if self._setting == "auto" else self._setting:
            return self._succeeds(achieved, desired, infos)
        return np.zeros(len(achieved), bool)

    def _succeeds(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        if self._success:
            return self._success(achieved, desired, infos) != 0
        # With a sparse reward, success pays what standing exactly on the goal pays.
        return self._reward(achieved, desired, infos) == self._reward(desired, desired, infos)

    def state_dict(self) -> dict[str, Any]:
        return {**self._seen, "is_vectorised": self._reward.is_vectorised}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen = {name: state[name] for name in self._seen}
        self._reward.is_vectorised = state.get("is_vectorised", True)


def _host(stored: Columns, path: tuple[str, ...], slots: np.ndarray) -> np.ndarray:
    return stored.read(path, slots).cpu().numpy()


def _infos(stored: Columns, slots: np.ndarray) -> np.ndarray:
    """One dict for each step, in an array, which is how Stable-Baselines3 passes them."""
    columns = {p[2:]: _host(stored, p, slots) for p in stored.tensors if p[:2] == ("next", "info")}
    if not columns:
        return np.full(len(slots), {}, object)
    infos: list[dict[str, Any]] = [{} for _ in slots]
    for (*groups, name), values in columns.items():
        if name.startswith("_") and (*groups, name[1:]) in columns:
            continue  # It says which steps have the entry of that name.
        has = columns.get((*groups, f"_{name}"))
        for row in range(len(slots)) if has is None else np.flatnonzero(has):
            place = infos[row]
            for group in groups:
                place = place.setdefault(group, {})
            is_text = name.endswith(UTF8)
            place[name.removesuffix(UTF8)] = bytes_as_text(values[row]) if is_text else values[row]
    return np.array(infos)
