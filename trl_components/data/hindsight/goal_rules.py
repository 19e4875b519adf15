"""Asking a goal environment what another goal would have earned."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np

from trl_components.errors import InputError

GOAL_KEYS = ("achieved_goal", "desired_goal")
_WRONG_SHAPE = (TypeError, ValueError, IndexError, AttributeError, AssertionError)


class RowFunction:
    """Applies f(achieved, desired, info) to many rows: in one call, if that proves to be right.

    A function written for one goal may accept a batch and still be wrong, say by taking one norm
    over all of it. So the first batches are also worked out row by row. A function that takes only
    batches is given each row as a batch of one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._rows_to_check = function, 512
        self.is_vectorised = True

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        together = self._together(achieved, desired, infos)
        if together is not None and self._rows_to_check <= 0:
            return together
        return self._compared(together, achieved, desired, infos)

    def checked(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """For rows that look wrong. A batch may be misread only on rare steps, such as a crash."""
        return self._compared(self._together(achieved, desired, infos), achieved, desired, infos)

    def _compared(
        self, together: np.ndarray | None, achieved: np.ndarray, desired: np.ndarray, infos: Any
    ) -> np.ndarray:
        try:
            rows = [
                call_on_one(self._function, *row)
                for row in zip(achieved, desired, infos, strict=True)
            ]
        except KeyError as error:
            raise InputError(
                f"The environment reads info[{error}] to judge a goal. Add it to info_keys."
            ) from error
        apart = np.array(rows, np.float32).reshape(len(achieved))
        self.is_vectorised = together is not None and np.allclose(together, apart, atol=1e-5)
        self._rows_to_check -= len(achieved) - 1  # A single row proves nothing.
        # Once checked, `together`: a resumed run checks again, and must round as before.
        return together if together is not None and self.is_vectorised else apart

    def _together(self, achieved: np.ndarray, desired: np.ndarray, infos: Any) -> np.ndarray | None:
        if not self.is_vectorised:
            return None
        try:
            # Copies here and below, since a function may work in place: `achieved -= desired`.
            values = self._function(achieved.copy(), desired.copy(), infos)
            return np.array(values, np.float32).reshape(len(infos))
        except _WRONG_SHAPE:
            return None


def call_on_one(function: Callable[..., Any], achieved: Any, desired: Any, info: dict) -> float:
    try:
        return float(np.asarray(function(copy(achieved), copy(desired), info)).item())
    except _WRONG_SHAPE as error:
        try:
            batch = np.array([achieved]), np.array([desired]), np.array([info])
            return float(np.asarray(function(*batch)).item())
        except _WRONG_SHAPE:
            raise error from None


class _Spy(dict):
    def __init__(self, info: dict[str, Any]) -> None:
        super().__init__(info)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.read.add(str(key))
        return super().__contains__(key)


def goal_method(env: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def success_method(env: Any) -> Callable[..., Any] | None:
    """The test of success in Gymnasium-Robotics and panda-gym, which ignores info."""
    task = goal_method(env, "task")
    found = goal_method(getattr(env, "unwrapped", env), "_is_success") or getattr(
        task, "is_success", None
    )
    if found is None:
        return None
    try:
        inspect.signature(found).bind("achieved", "desired")
    except TypeError:  # The name is also used for a test of the environment's own state.
        return None
    except ValueError:  # A compiled function may have no signature.
        pass
    return lambda achieved, desired, _: found(achieved, desired)


def info_keys_read(env: gym.Env, observation: Any, info: dict[str, Any]) -> list[str]:
    """The entries of info that judging a step asks for, under its own goal or one that it meets.

    A function may look at info only on success, as in `is_near and not info["crashed"]`.
    """
    spy = _Spy(info)
    for name, goal in itertools.product(("compute_reward", "compute_terminated"), GOAL_KEYS):
        if (method := goal_method(env, name)) is not None:
            # An entry that it insists on and that info lacks is named when steps are judged.
            with contextlib.suppress(NotImplementedError, KeyError):
                call_on_one(method, observation["achieved_goal"], observation[goal], spy)
    return sorted(spy.read)
