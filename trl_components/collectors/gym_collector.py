"""Collecting transitions from Gymnasium environments."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch.utils._pytree import tree_map_only
from torchrl.collectors import BaseCollector

from trl_components.collectors.acting import ActionSource, stack_observations
from trl_components.collectors.episodes import Episode
from trl_components.collectors.runners import LocalRunner
from trl_components.collectors.sources import EnvSource, open_runner
from trl_components.collectors.workspace import Step, build_workspace
from trl_components.envs.edge import OPTIONAL, REQUIRED, Wanted
from trl_components.envs.normalizers import Statistics
from trl_components.envs.single import Turn
from trl_components.errors import InputError, NonFiniteError, RunError
from trl_components.modules.base import text_use
from trl_components.seeding import derive_seed
from trl_components.spaces import Key
from trl_components.text import Vocabulary

_MAX_BACKLOG = 100_000


class GymCollector(BaseCollector):
    """Yields workspaces of shape [envs, time], in TorchRL's layout.

    The policy explores, and acts with its live weights. What it writes under `("next", key)` is
    its `key` at the next step. That state is zero at a first step, where `is_init` is set.

    Args:
        env: an id, a factory, an environment, or a vector environment in any autoreset mode.
        policy: a TensorDictModule that writes `action`, or None for random actions.
        frames_per_batch: steps in a workspace, over all environments.
        total_frames: where iteration stops. -1 is never.
        num_envs: copies to make of an id or a factory.
        seed: seeds the environments, warm-up and noise. A policy samples from torch's generator.
        init_random_frames: steps of uniformly random actions at the start.
        exploration_noise: the standard deviation of Gaussian noise on the policy's actions, as a
            share of half the action range.
        subprocesses: give each environment a process.
        policy_device: act there, with a copy that is refreshed before each workspace.
        info_keys: entries of info to store under ("next", "info"). A mapping gives each a value
            for the steps that lack it. "name?" is stored if a step has it, beside a flag "_name".
        terminal_info_key: a step whose info has this key set, such as Atari's "lost_life", is
            stored as the terminal one of its trajectory, while the environment plays on.
        text_key, vocabulary: as for `ObservationEncoder`, and by default the policy's.
        policy_keys: further outputs of the policy to store, or keys of its state. Beside such
            outputs, the stored action is the policy's own, also where the bounds clipped it.
    """

    def __init__(
        self,
        env: EnvSource,
        policy: Any = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        num_envs: int = 1,
        seed: int | None = None,
        init_random_frames: int = 0,
        exploration_noise: float = 0.0,
        subprocesses: bool = False,
        policy_device: torch.device | str | None = None,
        info_keys: Sequence[str] | Mapping[str, Any] = (),
        terminal_info_key: str | None = None,
        text_key: str | None = None,
        vocabulary: Vocabulary | None = None,
        policy_keys: Sequence[Key] = (),
    ) -> None:
        super().__init__()
        declared = text_use(policy)
        self.text_key = text_key or declared.key
        self.vocabulary = vocabulary or declared.vocabulary or Vocabulary()
        wanted = _wanted(self.text_key, info_keys, terminal_info_key)
        self._runner = runner = open_runner(env, num_envs, subprocesses, wanted)
        self.observation_space, self.action_space = runner.observation_space, runner.action_space
        self.policy, self.num_envs = policy, runner.count
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        self.total_frames, self.init_random_frames = total_frames, init_random_frames
        self._steps_in(frames_per_batch)
        self._actions = ActionSource(
            policy,
            self.action_space,
            explore=True,
            count=self.num_envs,
            noise=exploration_noise,
            device=policy_device,
            policy_keys=[policy_keys] if isinstance(policy_keys, str) else policy_keys,
        )
        if policy is None or init_random_frames:
            self._actions.check_random()
        if self._actions.own_outputs and (
            policy is None or init_random_frames or exploration_noise
        ):
            raise InputError(
                "policy_keys would describe the policy's action, and with warm-up or noise another "
                "is taken. Leave out init_random_frames and exploration_noise."
            )
        self.frames = self._next_id = 0
        self._finished: collections.deque[Episode] = collections.deque(maxlen=10_000)
        self.set_seed(int(np.random.default_rng().integers(2**31)) if seed is None else seed)
        self.entries = runner.entries
        self.observation_statistics: Statistics = runner.observation_statistics()
        """Those of a `NormalizeObservation` wrapper. The list is kept up to date."""
        if self.observation_statistics and policy is not None:  # For whatever evaluates it.
            vars(policy)["observation_statistics"] = self.observation_statistics

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes from `seed`."""
        self._seed = seed
        self._before_failure: dict[str, Any] | None = None
        self._actions.generator = np.random.default_rng(derive_seed(seed, "actions"))
        self._runner.reset(seed)
        self._pending: list[list[Step]] = [[] for _ in range(self.num_envs)]
        self._ids, self._returns = [0] * self.num_envs, [0.0] * self.num_envs
        self._lengths = [0] * self.num_envs
        for index in range(self.num_envs):
            self._start_episode(index)
        return seed

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        """If the environment is a single instance, call this after each episode, and say so."""
        runner = self._runner
        if not (isinstance(runner, LocalRunner) and isinstance(runner.envs[0].env, Turn)):
            return False

        def take_turn() -> None:
            self._share_statistics()
            between_episodes()

        runner.envs[0].between_episodes = take_turn
        return True

    def _share_statistics(self) -> None:
        if self.observation_statistics:
            self.observation_statistics[:] = self._runner.observation_statistics()

    def iterator(self) -> Iterator[TensorDict]:
        while self.total_frames < 0 or self.frames < self.total_frames:
            left = (
                self.frames_per_batch if self.total_frames < 0 else self.total_frames - self.frames
            )
            yield self.collect(min(self.frames_per_batch, left + -left % self.num_envs))

    def collect(self, frames: int | None = None) -> TensorDict:
        """One workspace of `frames` steps, by default `frames_per_batch`.

        If it fails, the collector's state is as it was before, and can be saved.
        """
        length = self._steps_in(self.frames_per_batch if frames is None else frames)
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self._before_failure is not None:
            self.load_state_dict(self._before_failure)
        for index in self._runner.recover():
            self._start_episode(index)
        counters, episodes = self._counters(), self._runner.mark()
        random, finished = torch.get_rng_state(), len(self._finished)
        try:
            workspace = self._play(length)
        except Exception:
            torch.set_rng_state(random)
            while len(self._finished) > finished:
                self._finished.pop()
            self._before_failure = self._state(counters, episodes())
            raise
        self.frames += length * self.num_envs
        self._share_statistics()
        if self.post_collect_hook is not None:
            self.post_collect_hook(workspace)
        return workspace

    def _play(self, length: int) -> TensorDict:
        with self._actions.acting():
            while (ready := min(map(len, self._pending))) < length:
                self._step(self.frames + ready * self.num_envs)
        rows = [queue[:length] for queue in self._pending]
        self._pending = [queue[length:] for queue in self._pending]
        if max(map(len, self._pending)) > _MAX_BACKLOG:
            raise RunError(
                "These environments spend steps on resets at such different rates that some are "
                f"{_MAX_BACKLOG:,} steps ahead. Use the SAME_STEP autoreset mode, or a factory."
            )
        return build_workspace(rows, self._runner.entries, self.vocabulary, self.frames)

    def _step(self, frames: int) -> None:
        runner, shown = self._runner, self._runner.observations
        observations = stack_observations(runner.entries, shown, self.vocabulary)
        at_random = self.policy is None or frames < self.init_random_frames
        try:
            actions, stored, outputs = self._actions.choose(observations, self.num_envs, at_random)
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} at step {frames:,}.") from None
        for index, step in enumerate(runner.step(actions)):
            if step is None:  # The policy saw the last episode's end, which it must forget.
                self._actions.forget(index)
                continue
            outcome, traj_id = step.outcome, self._ids[index]
            self._returns[index] += step.raw_reward
            self._lengths[index] += 1
            if outcome.terminated or outcome.truncated:
                self._finished.append(
                    Episode(self._returns[index], self._lengths[index], outcome.success)
                )
                self._start_episode(index)
            if outcome.ends_trajectory:
                outcome, self._ids[index] = outcome._replace(terminated=True), self._new_id()
                self._actions.forget(index)
            own = outputs and {key: value[index] for key, value in outputs.items()}
            self._pending[index].append(Step(shown[index], stored[index], outcome, traj_id, own))

    def _start_episode(self, index: int) -> None:
        self._ids[index], self._returns[index], self._lengths[index] = self._new_id(), 0.0, 0
        self._actions.forget(index)

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id - 1

    def _steps_in(self, frames: int) -> int:
        if frames < 1 or frames % self.num_envs:
            raise InputError(
                f"frames_per_batch must be a positive multiple of the {self.num_envs} "
                f"environments, not {frames}."
            )
        return frames // self.num_envs

    def pop_episodes(self) -> list[Episode]:
        """The episodes finished since the last call: at most the latest 10,000."""
        episodes = list(self._finished)
        self._finished.clear()
        return episodes

    def update_policy_weights_(self, policy_or_weights: Any = None, **options: Any) -> None:
        """Load the given weights into the policy. Its own live weights need no call."""
        weights = next((x for x in (policy_or_weights, *options.values()) if x is not None), None)
        if isinstance(weights, TensorDictBase):
            TensorDict.from_module(self.policy).data.update_(weights.data)
        elif weights is not None and weights is not self.policy:
            self.policy.load_state_dict(
                weights if isinstance(weights, dict) else weights.state_dict()
            )
        self._actions.sync()

    def state_dict(self) -> dict[str, Any]:
        """Counters, random state, and what it takes to play the open episodes again."""
        return self._before_failure or self._state(self._counters(), self._runner.open_episodes())

    def _counters(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "seed": self._seed,
            "generator": self._actions.generator.bit_generator.state,
            "next_id": self._next_id,
            "ids": list(self._ids),
            "returns": list(self._returns),
            "lengths": list(self._lengths),
            **({"memory": self._actions.memory.state_dict()} if self._actions.memory else {}),
        }

    def _state(self, counters: dict[str, Any], episodes: dict[str, Any]) -> dict[str, Any]:
        return {
            **counters,
            "vocabulary": self.vocabulary.state_dict(),
            "finished": [dataclasses.astuple(episode) for episode in self._finished],
            # As tensors, because torch.load refuses arrays by default.
            "episodes": tree_map_only(np.ndarray, torch.tensor, episodes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the stored episodes. One that does not replay is restarted, with a warning."""
        if len(state["ids"]) != self.num_envs:
            raise InputError(
                f"The state is of {len(state['ids'])} environments, not {self.num_envs}."
            )
        self.frames, self._seed, self._next_id = state["frames"], state["seed"], state["next_id"]
        self._actions.generator.bit_generator.state = state["generator"]
        self.vocabulary.load_state_dict(state["vocabulary"])
        self._ids, self._returns = list(state["ids"]), list(state["returns"])
        self._lengths = list(state["lengths"])
        self._finished.clear()
        self._finished.extend(Episode(*fields) for fields in state["finished"])
        self._pending, self._before_failure = [[] for _ in range(self.num_envs)], None
        if self._actions.memory is not None and "memory" in state:
            self._actions.memory.load_state_dict(state["memory"])
        episodes = tree_map_only(torch.Tensor, lambda x: x.cpu().numpy(), state["episodes"])
        for index in self._runner.restore(episodes, derive_seed(self._seed, "resume", self.frames)):
            self._start_episode(index)
        self._share_statistics()

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if close_env:
            self._runner.close()


def _wanted(
    text_key: str | None, info_keys: Sequence[str] | Mapping[str, Any], terminal_key: str | None
) -> Wanted:
    if isinstance(info_keys, Mapping):
        return Wanted(text_key, {}, dict(info_keys), terminal_key)
    names = [info_keys] if isinstance(info_keys, str) else info_keys
    needs = {name.removesuffix("?"): OPTIONAL if name.endswith("?") else REQUIRED for name in names}
    return Wanted(text_key, needs, {}, terminal_key)
