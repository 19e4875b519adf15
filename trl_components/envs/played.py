"""One environment as we play it: seeded, checked at its edge, and able to replay an episode."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from trl_components.actions.space import ActionSpace
from trl_components.envs.edge import Arrays, Edge, Outcome, Wanted, check_interface
from trl_components.envs.seeding import seed_spaces
from trl_components.envs.single import Turn
from trl_components.envs.statistics.normalizers import RAW_REWARD, Normalizers, flag_of
from trl_components.envs.statistics.records import Path
from trl_components.errors import InputError
from trl_components.process.seeding import derive_seed

MAX_RECORDED_STEPS = 200_000
"""A longer episode is not recorded, so that one that never ends does not fill the memory."""

Record = dict[str, Any]
"""An episode's number, actions and summed rewards, and the normalisers' state before it."""


Advance = tuple[Outcome, float, Arrays]
"""An outcome, its reward before any normaliser, and what the environment shows now,
which is after a reset if the episode ended."""


class PlayedEnv:
    """Of `count` environments, number `index` plays episodes index, index + count, and so on."""

    def __init__(self, env: gym.Env, index: int, count: int, wanted: Wanted) -> None:
        self.env, self._index, self._count = env, index, count
        self.edge = Edge(*checked_spaces(env), wanted)
        self._to_env = ActionSpace(env.action_space).to_env
        self.normalizers = Normalizers(env)
        self.between_episodes: Callable[[], None] | None = None
        self._seed = 0
        self._before: Record | None = None
        self._record: Record = {"episode": -1}

    def description(self) -> tuple[gym.Space, gym.Space, list]:
        return self.env.observation_space, self.env.action_space, self.edge.entries

    def begin(self, seed: int) -> Arrays:
        self._seed, self._record = seed, {"episode": -1}
        return self.reset()

    def reset(self) -> Arrays:
        """Start the next episode."""
        if self._was_interrupted:
            self.normalizers.move_to(self.env)
        episode = self._record["episode"] + 1
        self._before = self._record if episode else None
        self._record = {"episode": episode, "actions": [], "paid": 0.0}
        self._record["normalizers"] = self.normalizers.state()
        seed = derive_seed(self._seed, episode * self._count + self._index)
        seed_spaces(self.env, seed)
        try:
            result = self.env.reset(seed=seed)
        except Exception as error:
            check_interface(error, "reset")
            raise
        return self.edge.start(result)

    def advance(self, action: Any) -> Advance:
        """One step, and a reset if it ends the episode."""
        if self.normalizers.taps:
            self.normalizers.begin_step()
            outcome = self._step(action)
            outcome, raw = with_unscaled(outcome, self.normalizers.unscaled(self.edge.entries), 0)
        else:
            outcome = self._step(action)
            raw = outcome.reward
        if not (outcome.terminated or outcome.truncated):
            return outcome, raw, outcome.following
        if self.between_episodes is not None:
            self.between_episodes()
        return outcome, raw, self.reset()

    def _step(self, action: Any) -> Outcome:
        record = self._record
        if (actions := record["actions"]) is not None:
            actions.append(action)
            if len(actions) > MAX_RECORDED_STEPS:
                record["actions"] = None
        try:
            # A copy, since some environments clip or scale their argument in place.
            result = self.env.step(self._to_env(action.copy()))
        except Exception as error:
            check_interface(error, "step")
            raise
        outcome = self.edge.outcome(result)
        record["paid"] += outcome.reward
        return outcome

    @property
    def _was_interrupted(self) -> bool:
        return isinstance(self.env, Turn) and self.env.was_interrupted

    def recover(self) -> tuple[Arrays, bool] | None:
        """Start again if someone else has used a single instance. Also says if steps were lost."""
        if not self._was_interrupted:
            return None
        if self._record["actions"] != []:
            return self.reset(), True
        self.normalizers.restore(self._record["normalizers"])  # That first observation is undone.
        before, self._record = self._before, {"episode": self._record["episode"] - 1}
        observation, self._before = self.reset(), before
        return observation, False

    def ask_normalizers(self, method: str, *arguments: object) -> Any:
        return getattr(self.normalizers, method)(*arguments)

    def record(self) -> Record:
        """The open episode. If that has no step yet, also the one before, to check rewards by."""
        return self.mark()()

    def mark(self) -> Callable[[], Record]:
        """Gives later what `record` gives now."""
        record, before, seed = dict(self._record), self._before, self._seed
        length = len(record["actions"] or ())
        if record["actions"] is None:  # Nothing will lead from the episode's start to here.
            record["normalizers"] = self.normalizers.state()

        def recorded() -> Record:
            actions = record["actions"] and record["actions"][:length]
            earlier = _as_arrays(before) if actions == [] and before else None
            return {**_as_arrays({**record, "actions": actions}), "seed": seed, "before": earlier}

        return recorded

    def replay(self, record: Record) -> tuple[Arrays | None, bool]:
        """The observation after `record`, or None if it is lost, and whether the rewards repeat."""
        self._seed, self._record = record["seed"], {}
        same_rewards, observation = True, None
        for each in filter(None, (record.get("before"), record)):
            self._record["episode"] = each["episode"] - 1
            self.normalizers.restore(each.get("normalizers", []))
            observation = self.reset()
            for action in () if each["actions"] is None else np.array(each["actions"]):
                outcome = self._step(action)
                observation = None if outcome.terminated or outcome.truncated else outcome.following
                if observation is None:
                    break
            if each["actions"] is not None and "paid" in each:
                same_rewards &= math.isclose(self._record["paid"], each["paid"], rel_tol=1e-9)
        return None if record["actions"] is None else observation, same_rewards

    def close(self) -> None:
        self.env.close()


def with_unscaled(outcome: Outcome, unscaled: dict[Path, Any], row: int) -> tuple[Outcome, float]:
    """The outcome with one environment's part of `unscaled` in its info, and its raw reward."""
    if not unscaled:
        return outcome, outcome.reward
    info = {path: np.asarray(x[row], np.float32) for path, x in unscaled.items()}
    raw = float(unscaled[RAW_REWARD][row]) if RAW_REWARD in info else outcome.reward
    info |= {flag_of(path): np.array(True) for path in info}
    return outcome._replace(info={**outcome.info, **info}), raw


def checked_spaces(env: gym.Env) -> tuple[gym.Space, gym.Space]:
    if not all(
        isinstance(getattr(env, f"{x}_space", None), gym.Space) for x in ("observation", "action")
    ):
        raise InputError(
            "The environment needs two Gymnasium spaces: observation_space and action_space. For "
            "one of TorchRL's in several processes, pass a ParallelEnv."
        )
    return env.observation_space, env.action_space


def _as_arrays(record: Record) -> Record:
    actions = record.get("actions")
    return {**record, "actions": None if actions is None else np.array(actions)}
