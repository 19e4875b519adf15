"""Playing environments that step in tensors, without leaving their device."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from trl_components.actions.moves import Moves
from trl_components.actions.space import ActionSpace
from trl_components.collectors.acting.calling import PolicyCaller
from trl_components.collectors.acting.noise import ActionNoise, HeldNoise
from trl_components.collectors.episodes import MAX_UNREAD, Episode
from trl_components.collectors.players.base import Acting
from trl_components.envs.batched.tensors import CUT, TensorEnv, Tensors
from trl_components.envs.edge import success_in
from trl_components.envs.statistics.normalizers import RAW_REWARD, Normalizing, flag_of
from trl_components.envs.statistics.records import as_arrays, as_tensors
from trl_components.errors import InputError, NonFiniteError
from trl_components.process.seeding import derive_seed
from trl_components.spaces import MASK, NOISE, Entry
from trl_components.tensordicts import Leaves, moved, nested, path_of

_MAX_UNREAD_STEPS = 2**24


class TensorPlayer:
    """On an accelerator, finished episodes and bad numbers show only when episodes are popped."""

    def __init__(self, env: TensorEnv, acting: Acting, explore: bool = True) -> None:
        self._env, self._acting, self.count = env, acting, env.count
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.normalizers: Normalizing = env.normalizers
        options = {"device": acting.policy_device, "policy_keys": acting.policy_keys}
        self.caller = PolicyCaller(
            acting.policy,
            explore=explore,
            count=env.count,
            action_key=env.action_key,
            **options,  # type: ignore[arg-type]
        )
        self._space = ActionSpace(env.action_space)
        self._moves = Moves(self._space)
        if acting.draws_at_random:
            self._space.check_bounded()
        self._noise, self._held_noise = (
            ActionNoise(acting.exploration_noise, env.action_space),
            None,
        )
        if acting.hold_noise > 1:
            self._held_noise = HeldNoise(acting.hold_noise, env.action_space, env.count)
        self._first_id = self._steps = 0
        self._is_finite: dict[str, Tensor] = {}
        self._unread: list[Tensor] = []
        self._finished: list[Episode] = []

    @property
    def entries(self) -> list[Entry]:
        return self._env.entries

    def start(self, seed: int) -> None:
        self._seed, self._generator = seed, np.random.default_rng(derive_seed(seed, "actions"))
        self._env.reset(derive_seed(seed))
        self._device = device = next(iter(self._env.observations.values())).device
        space = self._space
        self._bounds = [self._sent(np.array(end)) for end in (space.low, space.high)]
        self._is_whole, self._is_exact = map(self._sent, (space.is_whole, space.is_exact))
        # No environment can have started more episodes than it has made steps.
        self._first_id, self._steps = self._first_id + self._steps * self.count, 1
        self._ids = self._first_id + torch.arange(self.count, device=device)
        self._totals = torch.zeros(2, self.count, device=device)  # Returns and lengths.
        self._has_ended = torch.zeros(self.count, dtype=torch.bool, device=device)
        self._has_chosen_well = torch.ones((), dtype=torch.bool, device=device)
        self._shares = torch.ones((), device=device)
        self._forget(torch.ones(self.count, dtype=torch.bool, device=device))

    def _forget(self, chosen: Tensor) -> None:
        if (memory := self.caller.memory) is not None:
            memory.initial |= self._env.initial_state
            memory.reset(chosen)
        if self._noise.varies:
            fresh = self._sent(self._noise.shares(self._generator, self.count))
            self._shares = fresh.where(chosen.view_as(fresh), self._shares)

    def play(self, length: int, frames: int, warm_up: int) -> TensorDict:
        if self._env.turns.is_lost(lambda: bool(self._has_ended.all())):
            self._read()
            self.start(derive_seed(self._seed, "turn"))
        steps = []
        with self.caller.acting():
            for time in range(frames, frames + length * self.count, self.count):
                self._noise.move_to(time)
                steps.append(self.step(self._acting.chance_at(time, warm_up)))
        tensors = _stacked(steps)
        observed = [(*side, *path_of(x.key)) for x in self.entries for side in ((), ("next",))]
        checked = [*observed, ("action",), ("next", "reward")]
        for path in (path for path in checked if tensors[path].is_floating_point()):
            name, is_finite = ".".join(path).removeprefix("next."), tensors[path].isfinite().all()
            self._is_finite[name] = is_finite & self._is_finite.get(name, is_finite)
        if self._device.type == "cpu" or len(self._unread) * self.count > _MAX_UNREAD_STEPS:
            self._read()
        return nested(tensors, (self.count, length))

    def step(self, at_random: float) -> Leaves:
        """One step of each environment, inside `caller.acting()`."""
        shown = self._env.observations
        legal = self._moves.legal(shown)
        action, stored, outputs = self._choose(shown, legal, at_random)
        if legal is not None:
            self._moves.note(action, legal)
        self._env.normalizers.begin_step()
        step = self._env.step(self._space.to_env(action))
        unscaled = self._unscaled()
        done, is_real = step.done, step.is_real
        row: Leaves = {path_of(key): x for key, x in {**shown, **outputs}.items()}
        row |= {("next", *path_of(key)): x for key, x in step.following.items()}
        row |= {("next", "info", *path_of(key)): x for key, x in (step.info | unscaled).items()}
        ends = {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        row |= {("next", name): x[:, None] for name, x in {**ends, "done": done}.items()}
        row |= {("action",): stored, ("collector", "traj_ids"): self._ids}
        gained = torch.stack([unscaled.get(RAW_REWARD, step.reward), torch.ones_like(step.reward)])
        if is_real is not None:
            row[MASK], done, gained = is_real, done & is_real, gained.masked_fill(~is_real, 0)
        totals = self._totals + gained
        if step.earlier is not None:
            totals[0] += step.earlier
        success = torch.full_like(step.reward, torch.nan) if step.success is None else step.success
        is_whole = done & ~step.info[CUT] if CUT in step.info else done
        self._unread.append(torch.cat([totals * is_whole, success[None]]))
        self._has_ended |= done
        self._totals, self._ids = totals.masked_fill(done, 0), self._ids + done * self.count
        self._steps += 1
        self._forget(done if is_real is None else done | ~is_real)
        return row

    def _unscaled(self) -> Tensors:
        found = self._env.normalizers.unscaled(self.entries)
        info: Tensors = {}
        for path, value in found.items():
            info[path] = moved(torch.as_tensor(value).float(), self._device)
            info[flag_of(path)] = torch.ones(self.count, dtype=torch.bool, device=self._device)
        return info

    def _choose(
        self, shown: Tensors, legal: Tensor | None, at_random: float
    ) -> tuple[Tensor, Tensor, Tensors]:
        """The action to take, the one to store, and what else is to be stored."""
        caller = self.caller
        if self._acting.policy is None or (at_random >= 1 and caller.memory is None):
            return (action := self._random(legal)), action, {}
        inputs = {key: value.clone() for key, value in shown.items()}
        if self._held_noise is not None:
            inputs[NOISE] = moved(self._held_noise.next(self._generator), self._device)
        given, outputs = caller.call(inputs)
        space, shape = self._space, (self.count, *self._space.shape)
        given = given if isinstance(given, Tensor) else space.from_env(given, shape[:1])
        space.check_size(tuple(given.shape), self.count)
        action = given = moved(given, self._device).reshape(shape).clone()
        if self._noise.is_on:
            action = action + self._shares * self._sent(
                self._noise.draw(self._generator, self.count)
            )
        action = self._with_options(action) if space.sizes else action.clamp(*self._bounds)
        if at_random:
            rows = self._sent(self._generator.random(self.count) < at_random)
            action = torch.where(
                rows.view(-1, *[1] * (action.ndim - 1)), self._random(legal), action
            )
        kept = {} if outputs is None else caller.further(outputs, action)
        kept = {key: moved(value, self._device).clone() for key, value in kept.items()}
        return action, given if caller.own_outputs and not space.is_exact.all() else action, kept

    def _with_options(self, given: Tensor) -> Tensor:
        """As `ActionSpace.fit`. A choice that is no option is reported later."""
        whole = given.round() if given.is_floating_point() else given.long()
        action = torch.where(self._is_whole, whole, given).clamp(*self._bounds)
        is_wrong = (action != given) & self._is_exact
        self._has_chosen_well = self._has_chosen_well & ~is_wrong.any()
        return action.float() if self._space.is_nested else action.long()

    def _random(self, legal: Tensor | None) -> Tensor:
        if legal is not None:
            return self._moves.random(self._generator, legal)
        drawn = self._space.random(self._generator, self.count)
        return self._sent(drawn if drawn.dtype.kind == "f" else drawn.astype(np.int64))

    def _sent(self, values: np.ndarray) -> Tensor:
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        return moved(torch.from_numpy(values), self._device)

    def ended(self) -> list[tuple[int, Episode]]:
        """The episodes that have ended since the last call, each after its environment's number."""
        if not self._has_chosen_well:
            raise InputError(f"The policy chose an action that is not in {self.action_space}.")
        self._moves.check()
        self._env.check()
        steps, self._unread = self._unread, []
        rows = torch.stack(steps).mT.cpu().numpy() if steps else np.zeros((0, 0, 3))
        return [
            (
                env,
                Episode(
                    float(rows[time, env, 0]), int(rows[time, env, 1]), _success(rows[time, env, 2])
                ),
            )
            for time, env in np.argwhere(rows[..., 1])[-MAX_UNREAD - self.count :].tolist()
        ]

    def open_episodes(self) -> list[Episode]:
        return [Episode(total, int(length), None) for total, length in self._totals.T.tolist()]

    def _read(self) -> None:
        for name, is_finite in self._is_finite.items():
            if not is_finite:
                raise NonFiniteError(f"The entry {name!r} of a step is not finite.")
        self._finished = [*self._finished, *(episode for _, episode in self.ended())][-MAX_UNREAD:]

    def pop_episodes(self) -> list[Episode]:
        self._read()
        episodes, self._finished = self._finished, []
        return episodes

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        return self._env.turns.offer_to(between_episodes)

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {
            "seed": self._seed,
            "next_id": self._first_id + self._steps * self.count,
            "finished": [(x.total_reward, x.length, x.success) for x in self._finished],
            "normalizers": as_tensors(self._env.normalizers.state()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        warnings.warn(
            "An environment of tensors does its own resetting, so its episodes cannot be played "
            "again. New episodes start.",
            stacklevel=3,
        )
        self._first_id, self._steps = state["next_id"], 0
        self._finished, self._unread = [Episode(*fields) for fields in state["finished"]], []
        self._env.normalizers.restore(as_arrays(state.get("normalizers", [])))
        self.start(derive_seed(state["seed"], "resume", state["frames"]))

    def close(self) -> None:
        self._env.close()


def _stacked(steps: list[Leaves]) -> Leaves:
    """[envs, time]. Zeros stand where a step lacks an optional entry of info."""
    examples = {path: value for step in steps for path, value in step.items()}
    return {
        path: torch.stack([x[path] if path in x else torch.zeros_like(like) for x in steps], 1)
        for path, like in examples.items()
    }


def _success(value: float) -> bool | None:
    return None if np.isnan(value) else success_in({"success": float(value)})
