"""Collecting transitions from Gymnasium's and TorchRL's environments."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector

from trl_components.collectors.acting.calling import Call, check_policy
from trl_components.collectors.acting.noise import Scale
from trl_components.collectors.episodes import MAX_UNREAD, Episode
from trl_components.collectors.players.array_player import ArrayPlayer
from trl_components.collectors.players.base import Acting, Epsilon, Player
from trl_components.collectors.players.opening import EnvSource, open_envs
from trl_components.collectors.players.runners import Runner
from trl_components.collectors.players.tensor_player import TensorPlayer
from trl_components.envs.edge import OPTIONAL, REQUIRED, Wanted
from trl_components.envs.statistics.normalizers import hold_for
from trl_components.envs.statistics.records import (
    Carried,
    Statistics,
    as_arrays,
    as_tensors,
    carried_by,
    carry,
    scale_alike,
)
from trl_components.errors import InputError
from trl_components.modules.encoders.base import text_use
from trl_components.modules.encoders.normalizer import ObservationNormalizer
from trl_components.process import seeding
from trl_components.spaces import Key
from trl_components.tensordicts import moved, nested
from trl_components.text import Vocabulary


class GymCollector(BaseCollector):
    """Yields workspaces of shape [envs, time], in TorchRL's layout.

    The policy explores, and acts with its live weights. What it writes under `("next", key)` is
    its `key` at the next step. At a first step `is_init` is set, and that state is what a
    `TensorDictPrimer` of the environment or of the policy's modules says, or else zero.

    Args:
        env: an id, a factory, a Gymnasium environment, a vector environment in any autoreset
            mode, or a TorchRL environment. One that steps in tensors is played on its device.
        policy: a TensorDictModule that writes `action`, or None for random actions.
        frames_per_batch: steps in a workspace, over all environments.
        total_frames: where iteration stops. -1 is never.
        num_envs: copies to make of an id or a factory.
        seed: seeds the environments, warm-up and noise. A policy samples from torch's generator.
        init_random_frames: steps of uniformly random actions at the start.
        exploration_noise: the standard deviation of Gaussian noise on the policy's actions, as a
            share of half the action range. With a pair, each episode draws its own between them.
            A function gives it from the steps so far.
        hold_noise: a stochastic policy samples with the same noise for up to this many steps. It
            must have `takes_noise`, as `SquashedGaussianActor` does.
        epsilon: the chance of a random action, or a function that gives it from the steps so far.
        subprocesses: give each environment a process.
        policy_device: act there, with a copy that is refreshed before each workspace.
        device: move each workspace there. As in TorchRL, it is also the default `policy_device`.
        info_keys: entries of info to store under ("next", "info"). A mapping gives each a value
            for the steps that lack it. "name?" is stored if a step has it, beside a flag "_name".
        terminal_info_key: a step whose info has this key set, such as Atari's "lost_life", is
            stored as the terminal one of its trajectory, while the environment plays on.
        text_key, vocabulary: as for `ObservationEncoder`, and by default the policy's.
        policy_keys: further outputs of the policy to store, keys of its state, or `is_init`. With
            further outputs, the stored action is the policy's own, before any clipping.
        wrap_call: before each workspace of a Gymnasium environment, it is given the function from
            observations to actions, and returns the one to use. See `training.CompiledActing`.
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
        exploration_noise: Scale = 0.0,
        hold_noise: int = 1,
        epsilon: Epsilon = 0.0,
        subprocesses: bool = False,
        policy_device: torch.device | str | None = None,
        device: torch.device | str | None = None,
        info_keys: Sequence[str] | Mapping[str, Any] = (),
        terminal_info_key: str | None = None,
        text_key: str | None = None,
        vocabulary: Vocabulary | None = None,
        policy_keys: Sequence[Key] = (),
        wrap_call: Callable[[Call], Call] | None = None,
    ) -> None:
        super().__init__()
        check_policy(policy)
        if policy is None and policy_keys:
            raise InputError("policy_keys needs a policy. For a warm-up, use init_random_frames.")
        layers = () if policy is None else policy.modules()
        if hold_noise < 1 or (
            hold_noise > 1 and not any(getattr(x, "takes_noise", False) for x in layers)
        ):
            raise InputError(
                "hold_noise is at least 1, and above that needs a policy with takes_noise."
            )
        declared = text_use(policy)
        self.text_key = text_key or declared.key
        self.vocabulary = vocabulary or declared.vocabulary or Vocabulary()
        wanted = _wanted(self.text_key, info_keys, terminal_info_key)
        self.info_keys = [*wanted.info_keys, *wanted.info_defaults]
        envs = open_envs(env, num_envs, subprocesses, wanted, policy)
        keys = [policy_keys] if isinstance(policy_keys, str) else policy_keys
        acting = Acting(
            policy,
            init_random_frames,
            exploration_noise,
            device if policy_device is None else policy_device,
            keys,
            wrap_call,
            hold_noise,
            epsilon,
        )
        acting.chance_at(0, 0)
        self._storing_device = None if device is None else torch.device(device)
        self.plays_tensors = not isinstance(envs, Runner)
        self._player: Player = (
            ArrayPlayer(envs, acting, self.vocabulary)
            if isinstance(envs, Runner)
            else TensorPlayer(envs, acting)
        )
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.policy, self.num_envs, self.frames = policy, envs.count, 0
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        self.total_frames, self.init_random_frames = total_frames, init_random_frames
        self._steps_in(frames_per_batch)
        if self._player.caller.own_outputs and (init_random_frames or exploration_noise or epsilon):
            raise InputError(
                "policy_keys would describe the policy's action, and with warm-up or noise another "
                "is taken. Leave out init_random_frames, exploration_noise and epsilon."
            )
        goes_on = self._take_statistics(carried_by(policy))
        self.set_seed(seeding.fresh_seed() if seed is None else seed)
        if not goes_on:  # Some normalisers have no statistics before their first observation.
            self._share_statistics()
        self.entries = self._player.entries
        self.normalizers: list[ObservationNormalizer] = []
        """Normalisers inside networks. Each is shown every workspace."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("exploration_noise", "hold_noise", "epsilon"):
            raise InputError(f"A collector's {name} is fixed when it is built.")
        super().__setattr__(name, value)

    def _take_statistics(self, known: Carried | None) -> bool:
        """From here the policy carries the environments' statistics.

        Returns whether they go on from some that it had.
        """
        envs, goes_on = self._player.normalizers, False
        self.carried = Carried([]) if known is None or known.is_final else known
        """The statistics of the first environment's normalisers, as of the latest workspace."""
        if known is not None and known.is_final:
            hold_for(envs, known)
        elif known is not None and known.now and scale_alike(known.now, envs.statistics()):
            envs.load(known.now)
            goes_on = True
        self.carried.now = envs.statistics()
        self._has_statistics = bool(self.carried.now)
        if self._has_statistics and self.policy is not None and not (known and known.is_final):
            carry(self.policy, self.carried)
        return goes_on

    def go_on_from(self, statistics: Statistics) -> None:
        """Start the episodes again, with these statistics in the environments' normalisers."""
        self._player.normalizers.load(statistics)
        self.carried.now = self._player.normalizers.statistics()
        self._player.start(self._seed)

    def check_statistics(self) -> None:
        """Refuse environments whose statistics could not be saved."""
        self._player.normalizers.check_reach()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes from `seed`."""
        self._seed = seed
        self._player.start(seed)
        return seed

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        """If the environment is a single instance, call this after each episode, and say so."""

        def take_turn() -> None:
            self._share_statistics()
            between_episodes()

        return self._player.take_turns(take_turn)

    def _share_statistics(self) -> None:
        if self._has_statistics:
            self.carried.now = self._player.normalizers.statistics()

    def iterator(self) -> Iterator[TensorDict]:
        while self.total_frames < 0 or self.frames < self.total_frames:
            left = (
                self.frames_per_batch if self.total_frames < 0 else self.total_frames - self.frames
            )
            yield self.collect(min(self.frames_per_batch, left + -left % self.num_envs))

    def collect(self, frames: int | None = None) -> TensorDict:
        """One workspace of `frames` steps, by default `frames_per_batch`.

        If it fails in an environment of arrays, the collector's state is as it was before, and can
        be saved.
        """
        if frames == 0:  # A round of offline training.
            empty = torch.zeros(self.num_envs, 0, 1)
            return nested({("next", "reward"): empty}, empty.shape[:2])
        length = self._steps_in(self.frames_per_batch if frames is None else frames)
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        workspace = self._player.play(length, self.frames, self.init_random_frames)
        if (device := self._storing_device) is not None:
            workspace = workspace.apply(lambda x: moved(x, device), device=device)
        self.frames += length * self.num_envs
        self._share_statistics()
        for normalizer in self.normalizers:
            if self.post_collect_hook != normalizer.update:  # Or it would count these twice.
                normalizer.update(workspace)
        if self.post_collect_hook is not None:
            self.post_collect_hook(workspace)
        return workspace

    def _steps_in(self, frames: int) -> int:
        if frames < 1 or frames % self.num_envs:
            raise InputError(
                f"frames_per_batch must be a positive multiple of the {self.num_envs} "
                f"environments, not {frames}."
            )
        return frames // self.num_envs

    def pop_episodes(self) -> list[Episode]:
        """The episodes finished since the last call: at most the latest 10,000."""
        if len(episodes := self._player.pop_episodes()) >= MAX_UNREAD:
            warnings.warn(
                f"Only the latest {MAX_UNREAD:,} episodes are kept, so any before them are left "
                "out. Call pop_episodes more often, or in a recipe lower log.every.",
                stacklevel=2,
            )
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
        self._player.caller.sync()

    def state_dict(self) -> dict[str, Any]:
        """Counters, random state, and what it takes to play the open episodes again."""
        own = {"frames": self.frames, "vocabulary": self.vocabulary.state_dict()}
        own["frozen_normalizers"] = [x.frozen for x in self.normalizers]
        return own | {"statistics": as_tensors(self.carried.now)} | self._player.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the stored episodes. One that does not replay is restarted, with a warning."""
        envs, statistics = self._player.normalizers, as_arrays(state.get("statistics", []))
        envs.load(statistics)  # For environments whose own state was lost in a failure.
        self._player.load_state_dict(state)
        self.frames = state["frames"]
        self.vocabulary.load_state_dict(state["vocabulary"])
        self.carried.now = envs.statistics(statistics)
        for x, frozen in zip(self.normalizers, state.get("frozen_normalizers", ()), strict=False):
            x.frozen = frozen

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self._player.normalizers.release()
        if close_env:
            self._player.close()


def _wanted(
    text_key: str | None, info_keys: Sequence[str] | Mapping[str, Any], terminal_key: str | None
) -> Wanted:
    if isinstance(info_keys, Mapping):
        return Wanted(text_key, {}, dict(info_keys), terminal_key)
    names = [info_keys] if isinstance(info_keys, str) else info_keys
    needs = {name.removesuffix("?"): OPTIONAL if name.endswith("?") else REQUIRED for name in names}
    return Wanted(text_key, needs, {}, terminal_key)
