"""The Learner: gradient updates of any LossModule, one at a time or a round of them."""

import contextlib
import copy
import functools
import itertools
import operator
import types
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeGuard, runtime_checkable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchrl.objectives import LossModule

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.graphs.adam import TraceableAdam
from trl_components.graphs.cache import StepCache, Wrap
from trl_components.graphs.internals import writes_to
from trl_components.graphs.precision import Precision, checked, half_layers, settled
from trl_components.process import distributed
from trl_components.process.threads import THREADS, adding_in_order
from trl_components.tensordicts import Path, flat, leaves, moved, nested
from trl_components.training.convention import takes_n_steps
from trl_components.training.gradients import FiniteWatch, GradientPass
from trl_components.training.groups import Group
from trl_components.training.optimizer_state import (
    DROP_PERIOD,
    drop_vanishing_moments,
    load_optimizer_state,
    optimizer_state,
)
from trl_components.training.roles import roles_of
from trl_components.training.rounds import MOST_UPDATES, RecordedRound, layout_of
from trl_components.training.steps import CompiledStep, DistributedStep, EagerStep, Step
from trl_components.training.targets import Following, completed, rates_of

_IS_CPU, _LAYOUT = operator.attrgetter("is_cpu"), operator.attrgetter("shape", "dtype")

Updaters = Sequence[protocols.Updater | tuple[protocols.Updater, int]]


_LONGEST_SILENCE = 1_000
"""In updates. Advice waits for the device."""


@runtime_checkable
class _WithOptionalState(Protocol):
    def optional_state(self) -> dict[str, Tensor]:
        """What stands for entries of its state dict that a checkpoint lacks."""


@runtime_checkable
class _Advising(Protocol):
    """A part of a loss, such as a value head, that reports later what it noted in updates."""

    def advise(self) -> None: ...


class Learner:
    """Owns optimisers, schedulers, clipping, delayed updates, target updates and compilation.

    If `torch.distributed` is initialised, all processes start from the first one's weights, and
    gradients are averaged over them before clipping.

    Args:
        loss: any module that maps a TensorDict to a TensorDict of losses and diagnostics. Put it
            on its device first.
        groups: what to train, by name.
        target_updaters: objects with `step()`, such as TorchRL's `SoftUpdate`. Write
            `(updater, period)` for one that steps only at every `period`-th update.
        compile: "auto" compiles if that will repay its cost, and stays eager, with a warning,
            if compiling is impossible. A Python value that the loss reads may change at any time,
            and the update is then compiled again. If that happens often, updates turn eager, with
            a warning. A tensor that is changed in place costs nothing, nor does a learning rate.
        total_updates: the planned number, for "auto". Without it, "auto" compiles once the run
            has proved long.
        cuda_graphs: record updates as CUDA graphs: each round of `train` as one, or else each
            `update`. Plain Adam and AdamW step inside, if they are `fused` or `capturable`.
        precision: "bfloat16" is for the products and convolutions of large inner layers. "auto"
            chooses it where it is known to be faster, and a loaded state keeps that choice.
    """

    def __init__(
        self,
        loss: nn.Module,
        groups: Mapping[str, Group],
        target_updaters: Updaters = (),
        *,
        compile: bool | Literal["auto"] = "auto",
        total_updates: int | None = None,
        cuda_graphs: bool = False,
        precision: Precision = "float32",
    ) -> None:
        if not any(group.period == 1 for group in groups.values()):
            raise InputError("A Learner needs at least one group whose period is 1.")
        self.loss, self._groups = loss, dict(groups)
        given = [item if isinstance(item, tuple) else (item, 1) for item in target_updaters]
        self._updaters = [updater for updater, _ in given]
        self._targets = [(completed(updater), period) for updater, period in given]
        self._device = next(iter(groups.values())).parameters[0].device
        self._on_cpu = self._device.type == "cpu"
        self._in_order = adding_in_order if self._on_cpu else contextlib.nullcontext
        self._is_auto, self._precision = precision == "auto", settled(precision, self._device)
        self._steps = StepCache[Step](
            loss,
            {name: group.optimizer for name, group in groups.items()},
            self._device,
            compile=compile,
            total_updates=total_updates,
            cuda_graphs=cuda_graphs,
            on_forget=self._forget_graphs,
        )
        self._latest: dict[str, Tensor] = {}
        self._untrained: set[str] = set()
        self._has_trained, self._advised_at = False, 0
        self._watch = FiniteWatch(groups, self._device)
        self._total_updates = total_updates or 0
        self._first_coefficients = {
            name: (x.clone(), writes_to(x)) for name, x in self._coefficients().items()
        }
        distributed.broadcast(self._weights().values())

    def _forget_graphs(self) -> None:
        self._rounds: dict[Hashable, RecordedRound] = {}
        self._samples: dict[Hashable, TensorDictBase] = {}
        for target, _ in self._targets:
            if isinstance(target, Following):
                target.find_tensors()

    def _weights(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.loss.state_dict().items() if isinstance(v, Tensor)}

    def _coefficients(self) -> dict[str, Tensor]:
        """Numbers such as gamma, which come from the code and so are not in the loss's state."""
        stored = self._weights()
        buffers = nn.Module.named_buffers(self.loss)
        return {name: x for name, x in buffers if not x.ndim and name not in stored}

    def _assigned_coefficients(self) -> dict[str, Tensor]:
        """Those that were written to since the learner was built, if only with their old value."""
        found = {}
        for name, x in self._coefficients().items():
            value, writes = self._first_coefficients.get(name, (x, writes_to(x)))
            if writes_to(x) != writes or not torch.equal(x, value):
                found[name] = x
        return found

    @property
    def updates(self) -> int:
        return self._steps.updates

    @property
    def compiled(self) -> bool:
        """Whether the next update runs compiled."""
        return self._steps.compiled

    @property
    def compile_seconds(self) -> float:
        return self._steps.compile_seconds

    def train(self, replay: protocols.Replay, count: int) -> None:
        """Make a round of `count` updates: draw each batch, update, and set its priorities.

        It gives what this loop does, bit for bit, and is a little faster:

            for batch in replay.batches(count):
                replay.update_priority(batch["index"], learner.update(batch)["td_error"])

        A loss that writes no `td_error` needs a replay without priorities.
        """
        if not hasattr(replay, "batches"):
            raise InputError(
                f"train needs a replay with batches(count), such as data.ReplayBuffer. With a "
                f"{type(replay).__name__}, call update on each of its samples."
            )
        with self._steps.alone():
            while count > 0 and self._steps.records:
                count -= self._train_recorded(replay, count)
            if count > 0:
                self._train_each(replay, replay.batches(count))

    def _train_each(self, replay: protocols.Replay, batches: Iterable[TensorDictBase]) -> None:
        for batch in batches:
            if (errors := self.update(batch).get("td_error", None)) is not None:
                replay.update_priority(batch["index"], errors)
            elif "priority_weight" in batch:
                raise InputError("This replay has priorities, and the loss writes no td_error.")

    def _train_recorded(self, replay: protocols.Replay, most: int) -> int:
        """Make some of the updates, as one graph if possible. Returns how many."""
        hosted = [period for x, period in self._targets if not _is_soft(x)]
        count = min(most, MOST_UPDATES, *(period - self.updates % period for period in hosted))
        place = replay.in_place() if isinstance(replay, protocols.InPlaceReplay) else None
        batches, given = iter(replay.batches(count)), list[TensorDictBase]()
        sample = None if place is None else self._samples.get(place.key)
        if sample is None:
            given.append(next(batches))
            if place is not None:  # This round shows the layout, for later ones to draw in a graph.
                self._samples[place.key] = given[0]
            elif "priority_weight" not in given[0]:  # No draw waits for an update.
                given += batches
                sample = given[0] if len({*map(layout_of, given)}) == 1 else None
        if sample is None or (steps := self._recordable(sample, count)) is None:
            self._train_each(replay, itertools.chain(given, batches))
            return count
        if (key := (*steps, place and place.key)) not in self._rounds:
            drawing = () if place is None else (replay, place.written)
            self._rounds[key] = RecordedRound(steps, *drawing)
        self._latest.update(self._rounds[key](self._groups, given))
        moving = self._plan(self.updates + count)[2]
        self._steps.updates += count
        self._steps.doubt()
        for target in moving:
            target.step()
        self._advise_if_overdue()
        return count

    def _recordable(self, sample: TensorDictBase, count: int) -> list[CompiledStep] | None:
        """The next steps, unless the host has to act in one or between two."""
        needs_loss = any(isinstance(x.scheduler, ReduceLROnPlateau) for x in self.groups.values())
        if needs_loss or not self._has_trained:
            return None
        plans, rounds = [self._plan(self.updates + 1 + x)[:2] for x in range(count)], self._rounds
        steps = {plan: self._step_for(sample, *plan)[0] for plan in dict.fromkeys(plans)}
        inside = {plan: x for plan, x in steps.items() if isinstance(x, CompiledStep)}
        is_current = self._steps.records and rounds is self._rounds
        return [inside[plan] for plan in plans] if is_current and inside == steps else None

    def update(self, batch: TensorDictBase) -> TensorDict:
        """Train on `batch`. It waits for the device at most once in 1,000 updates.

        Returns the losses that were trained, diagnostics, `grad_norm_<group>`, and the
        per-sample `td_error` if the loss writes one, all detached.
        """
        THREADS.mind_load()
        due, soft, others = self._plan(self.updates + 1)
        with self._in_order():
            step, tensors = self._step_for(batch, due, soft)
            totals, metrics = step(tensors)
        self._steps.updates += 1
        if not self._has_trained and "steps_to_next_obs" in batch:
            self._check_discounting()
        self._has_trained = True
        for target in others:
            self._steps.doubt()
            target.step()
        for name, total in totals.items():
            if (scheduler := self.groups[name].scheduler) is not None:
                self._steps.doubt()
                scheduler.step(*[total] * isinstance(scheduler, ReduceLROnPlateau))  # type: ignore[arg-type]
        if self.updates % DROP_PERIOD == 0:
            for group in self.groups.values():
                drop_vanishing_moments(group.optimizer)
        self._latest.update(metrics)
        self._advise_if_overdue()
        return flat(metrics)

    def _step_for(
        self, batch: TensorDictBase, due: tuple[str, ...], soft: tuple[Following, ...]
    ) -> tuple[Step, list[Tensor]]:
        found = leaves(batch)
        tensors = list(found.values())
        if not (self._on_cpu and all(map(_IS_CPU, tensors))):
            tensors = [moved(x, self._device) for x in tensors]
        tensors = list(map(Tensor.contiguous, tensors))
        kind = (due, soft, batch.batch_size, *found, *map(_LAYOUT, tensors))
        build = functools.partial(self._new_step, due, soft, list(found), tensors, batch.batch_size)
        return self._steps.get(kind, tensors, build), tensors

    def _plan(
        self, number: int
    ) -> tuple[tuple[str, ...], tuple[Following, ...], list[protocols.Updater]]:
        """For that update: the groups, the targets that a graph can move, and the other targets."""
        due = tuple(name for name, group in self.groups.items() if not number % group.period)
        moving = [target for target, period in self._targets if not number % period]
        soft = tuple(filter(_is_soft, moving))
        return due, soft, [x for x in moving if x not in soft]

    def _not_frozen(self, due: Sequence[str]) -> list[str]:
        frozen = [name for name in due if not self.groups[name].parameters]
        if len(frozen) == len(due):
            raise InputError(
                f"Every parameter of {', '.join(due)} is frozen: nothing can be trained."
            )
        if frozen:
            warnings.warn(f"{', '.join(frozen)} is frozen, and does not train.", stacklevel=3)
        return [name for name in due if name not in frozen]

    def _new_step(
        self,
        due: Sequence[str],
        moving: Sequence[Following],
        keys: list[Path],
        example: list[Tensor],
        batch_size: torch.Size,
        compile: Wrap,
        record: Wrap,
        adams: Mapping[str, TraceableAdam],
    ) -> Step:
        THREADS.plan(self.loss, batch_size.numel())

        @torch.enable_grad()
        def forward(tensors: list[Tensor]) -> object:
            return self.loss(nested(dict(zip(keys, tensors, strict=True)), batch_size))

        half = half_layers(self.loss, forward, example, self._precision, batch_size.numel())
        groups = self.loss, self.groups, self._not_frozen(due)
        work = GradientPass(*groups, keys, batch_size, self._watch, self._untrained, half)
        if distributed.world_size() > 1:
            return DistributedStep(work, moving, compile, record)
        if adams:
            return CompiledStep(work, moving, adams, compile, record)
        return EagerStep(work, moving, compile, record)

    def _check_discounting(self) -> None:
        roles = roles_of(self.loss)
        if not takes_n_steps(roles.loss) and (roles.targets or roles.critics is not None):
            warnings.warn(
                "These are n-step samples, and the loss does not say that it discounts by "
                "steps_to_next_obs. Use BootstrapLoss.reward_and_discount, or set replay.n_step=1. "
                "If it does, give it the attribute takes_n_steps = True.",
                stacklevel=1,
            )

    def check_finite(self) -> None:
        """Raise `NonFiniteError` if a loss or gradient has ever been NaN or infinite."""
        self._watch.check()

    def metrics(self) -> dict[str, float]:
        """The latest value of every scalar metric. This waits for the device."""
        self.check_finite()
        self._advise()
        metrics = {name: value.item() for name, value in self._latest.items() if value.ndim == 0}
        return metrics | self._checked_rates()

    def _advise(self) -> None:
        self._advised_at = self.updates
        for part in self.loss.modules() if self._has_trained else ():
            if isinstance(part, _Advising):
                part.advise()

    def _advise_if_overdue(self) -> None:
        """For a loop that never asks for `metrics`."""
        if self.updates - self._advised_at >= _LONGEST_SILENCE:
            self._advise()

    @property
    def groups(self) -> Mapping[str, Group]:
        """They cannot be replaced. For a fresh optimiser, clear its `state`."""
        return types.MappingProxyType(self._groups)

    def _checked_rates(self) -> dict[str, float]:
        """The scheduled learning rates, with a warning for each that has run out."""
        rates = {}
        for name, group in self.groups.items():
            if group.scheduler is not None:
                rate = rates[f"lr_{name}"] = float(group.optimizer.param_groups[0]["lr"])
                if not rate and 0 < self.updates < self._total_updates - 2 * group.period:
                    message = f"The schedule has brought the learning rate of {name} to 0 early."
                    warnings.warn(f"{message} The remaining updates change nothing.", stacklevel=1)
        return rates

    def state_dict(self) -> dict[str, Any]:
        """The loss with its networks and targets, the optimisers and the counters."""
        self.check_finite()
        groups, inner = self.groups.items(), roles_of(self.loss).loss
        return {
            "loss": self._weights(),
            "inner_loss": next((name for name, x in self.loss.named_modules() if x is inner), ""),
            "optimizers": {n: optimizer_state(g.optimizer) for n, g in groups},
            "schedulers": {n: g.scheduler.state_dict() for n, g in groups if g.scheduler},
            "coefficients": self._assigned_coefficients(),
            "target_rates": [rates_of(x) for x in self._updaters],
            "target_counters": [getattr(x, "counter", None) for x in self._updaters],
            **self._steps.state_dict(),
            "precision": self._precision,
            "precision_is_auto": self._is_auto,
            # Copies, since a recorded graph writes its metrics in place.
            "latest": {name: value.clone() for name, value in self._latest.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, loss in list(self.loss.named_modules()):
            place = f"{name}._value_estimator.".lstrip(".")
            if isinstance(loss, LossModule) and any(x.startswith(place) for x in state["loss"]):
                loss.value_estimator  # noqa: B018  # TorchRL's losses make it on first use.
        # In place throughout, since compiled graphs and target updaters hold these tensors.
        own = self._weights()
        stored = {k: v for k, v in _optional_state(self.loss).items() if k in own} | state["loss"]
        shapes = [{k: v.shape for k, v in weights.items()} for weights in (own, stored)]
        if different := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
            raise InputError(f"The stored weights do not fit these networks: see {different[0]}.")
        for name, tensor in own.items():
            tensor.copy_(stored[name])
        for name, value in state.get("coefficients", {}).items():
            self._coefficients()[name].copy_(value)
        for name, group in self.groups.items():
            load_optimizer_state(group.optimizer, state["optimizers"][name])
            if group.scheduler is not None and name in state.get("schedulers", ()):
                group.scheduler.load_state_dict(copy.deepcopy(state["schedulers"][name]))
        for updater, counter in zip(self._updaters, state["target_counters"], strict=False):
            if hasattr(updater, "counter") and counter is not None:
                updater.counter = counter
        for updater, rates in zip(self._updaters, state.get("target_rates", ()), strict=False):
            for name in rates.keys() & rates_of(updater):
                setattr(updater, name, rates[name])
        if self._is_auto and state.get("precision_is_auto"):
            self._precision = checked(state["precision"], self._device)
        self._steps.load_state_dict(state)
        self._watch.restart(self.updates)
        self._latest = {name: value.clone() for name, value in state["latest"].items()}
        self._checked_rates()  # A resumed run may end before it logs a row.


def _optional_state(loss: nn.Module) -> dict[str, Tensor]:
    return {
        f"{place}.{name}": value
        for place, part in loss.named_modules(remove_duplicate=False)
        if isinstance(part, _WithOptionalState)
        for name, value in part.optional_state().items()
    }


def _is_soft(updater: protocols.Updater) -> TypeGuard[Following]:
    return isinstance(updater, Following) and updater.is_traceable
