"""Playing environments that take and give NumPy arrays."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from trl_components.collectors.acting.actions import ActionSource, stack_observations
from trl_components.collectors.episodes import MAX_UNREAD, Episode
from trl_components.collectors.players.base import Acting
from trl_components.collectors.players.runners import Runner
from trl_components.collectors.players.workspace import Step, build_workspace
from trl_components.errors import InputError, NonFiniteError, RunError
from trl_components.graphs.internals import tree_map_only
from trl_components.process.seeding import derive_seed
from trl_components.spaces import Entry
from trl_components.text import Vocabulary

_MAX_BACKLOG = 100_000


class ArrayPlayer:
    """If `play` fails, its state is as it was before, and can be saved."""

    def __init__(self, runner: Runner, acting: Acting, vocabulary: Vocabulary) -> None:
        self._runner, self._acting, self.vocabulary = runner, acting, vocabulary
        self.count, self.normalizers = runner.count, runner.normalizers
        self.observation_space, self.action_space = runner.observation_space, runner.action_space
        self.caller = ActionSource(
            acting.policy,
            self.action_space,
            explore=True,
            count=self.count,
            noise=acting.exploration_noise,
            hold_noise=acting.hold_noise,
            device=acting.policy_device,
            policy_keys=acting.policy_keys,
            wrap_call=acting.wrap_call,
        )
        if acting.draws_at_random:
            self.caller.space.check_bounded()
        self._next_id = 0
        self._finished: collections.deque[Episode] = collections.deque(maxlen=MAX_UNREAD)

    @property
    def entries(self) -> list[Entry]:
        return self._runner.entries

    def start(self, seed: int) -> None:
        self._seed = seed
        self._before_failure: dict[str, Any] | None = None
        self.caller.generator = np.random.default_rng(derive_seed(seed, "actions"))
        self._runner.reset(seed)
        self._pending: list[list[Step]] = [[] for _ in range(self.count)]
        self._ids, self._returns = [0] * self.count, [0.0] * self.count
        self._lengths = [0] * self.count
        for index in range(self.count):
            self._start_episode(index)

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        return self._runner.take_turns(between_episodes)

    def play(self, length: int, frames: int, warm_up: int) -> TensorDict:
        if self._before_failure is not None:
            self.load_state_dict({**self._before_failure, "frames": frames})
        for index in self._runner.recover():
            self._start_episode(index)
        counters, episodes = self._counters(), self._runner.mark()
        random, finished = torch.get_rng_state(), len(self._finished)
        try:
            return self._play(length, frames, warm_up)
        except Exception:
            torch.set_rng_state(random)
            while len(self._finished) > finished:
                self._finished.pop()
            self._before_failure = self._state(counters, episodes())
            raise

    def _play(self, length: int, frames: int, warm_up: int) -> TensorDict:
        with self.caller.acting():
            while (ready := min(map(len, self._pending))) < length:
                self._step(frames + ready * self.count, warm_up)
        rows = [queue[:length] for queue in self._pending]
        self._pending = [queue[length:] for queue in self._pending]
        if max(map(len, self._pending)) > _MAX_BACKLOG:
            raise RunError(
                "These environments spend steps on resets at such different rates that some are "
                f"{_MAX_BACKLOG:,} steps ahead. Use the SAME_STEP autoreset mode, or a factory."
            )
        return build_workspace(rows, self._runner.entries, self.vocabulary, frames)

    def _step(self, frames: int, warm_up: int) -> None:
        runner, shown = self._runner, self._runner.observations
        observations = stack_observations(runner.entries, shown, self.vocabulary)
        at_random = self._acting.chance_at(frames, warm_up)
        self.caller.noise.move_to(frames)
        try:
            actions, stored, outputs = self.caller.choose(observations, self.count, at_random)
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} at step {frames:,}.") from None
        for index, step in enumerate(runner.step(actions)):
            if step is None:  # The policy saw the last episode's end, which it must forget.
                self.caller.forget(index)
                continue
            (outcome, raw_reward, _), traj_id = step, self._ids[index]
            self._returns[index] += raw_reward
            self._lengths[index] += 1
            if outcome.terminated or outcome.truncated:
                self._finished.append(
                    Episode(self._returns[index], self._lengths[index], outcome.success)
                )
                self._start_episode(index)
            if outcome.ends_trajectory:
                outcome, self._ids[index] = outcome._replace(terminated=True), self._new_id()
                self.caller.forget(index)
            own = outputs and {key: value[index] for key, value in outputs.items()}
            self._pending[index].append((shown[index], stored[index], outcome, traj_id, own))

    def _start_episode(self, index: int) -> None:
        self._ids[index], self._returns[index], self._lengths[index] = self._new_id(), 0.0, 0
        self.caller.forget(index)

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def pop_episodes(self) -> list[Episode]:
        episodes = list(self._finished)
        self._finished.clear()
        return episodes

    def state_dict(self) -> dict[str, Any]:
        return self._before_failure or self._state(self._counters(), self._runner.open_episodes())

    def _counters(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "generator": self.caller.generator.bit_generator.state,
            **self.caller.noise_state(),
            "next_id": self._next_id,
            "ids": list(self._ids),
            "returns": list(self._returns),
            "lengths": list(self._lengths),
            **({"memory": self.caller.memory.state_dict()} if self.caller.memory else {}),
        }

    def _state(self, counters: dict[str, Any], episodes: dict[str, Any]) -> dict[str, Any]:
        return {
            **counters,
            "finished": [dataclasses.astuple(episode) for episode in self._finished],
            # As tensors, because torch.load refuses arrays by default.
            "episodes": tree_map_only(np.ndarray, torch.tensor, episodes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["ids"]) != self.count:
            raise InputError(f"The state is of {len(state['ids'])} environments, not {self.count}.")
        self._seed, self._next_id = state["seed"], state["next_id"]
        self.caller.generator.bit_generator.state = state["generator"]
        self.caller.load_noise_state(state)
        self._ids, self._returns = list(state["ids"]), list(state["returns"])
        self._lengths = list(state["lengths"])
        self._finished.clear()
        self._finished.extend(Episode(*fields) for fields in state["finished"])
        self._pending, self._before_failure = [[] for _ in range(self.count)], None
        if self.caller.memory is not None and "memory" in state:
            self.caller.memory.load_state_dict(state["memory"])
        episodes = tree_map_only(torch.Tensor, lambda x: x.cpu().numpy(), state["episodes"])
        for index in self._runner.restore(
            episodes, derive_seed(self._seed, "resume", state["frames"])
        ):
            self._start_episode(index)

    def close(self) -> None:
        self._runner.close()
