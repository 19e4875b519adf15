"""The Learner: one gradient update of any LossModule."""

import contextlib
import copy
import functools
import math
import operator
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchrl.objectives import LossModule

from trl_components import protocols
from trl_components.errors import InputError, RunError, check_choice
from trl_components.graphs.adam import TraceableAdam
from trl_components.graphs.compilation import (
    TensorCensus,
    compile_step,
    missing_compiler,
    summary_of,
)
from trl_components.graphs.guard import Changed, FirstCallDiffers, Guard, Unrepeatable
from trl_components.modules import ValueHead
from trl_components.process import distributed
from trl_components.process.threads import THREADS, adding_in_order
from trl_components.tensordicts import flat, leaves, moved
from trl_components.training.gradients import FiniteWatch, GradientPass
from trl_components.training.groups import Group
from trl_components.training.optimizer_state import (
    DROP_PERIOD,
    drop_vanishing_moments,
    load_optimizer_state,
    optimizer_state,
)
from trl_components.training.steps import CompiledStep, DistributedStep, EagerStep, Step, Traceable
from trl_components.training.targets import TargetStep

T = TypeVar("T")
_IS_CPU, _REQUIRES_GRAD = operator.attrgetter("is_cpu"), operator.attrgetter("requires_grad")
_LAYOUT, _TRAINING = operator.attrgetter("shape", "dtype"), operator.attrgetter("training")

BREAK_EVEN_UPDATES = 8_000
"""About where the time that compiling saves a 2 x 256 SAC on a CPU has repaid a cold compile."""


class _CannotCompile(Exception):
    pass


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
        cuda_graphs: replay each update as a CUDA graph. Optimisers must be `capturable`, and a
            scheduled learning rate must be a tensor.
    """

    def __init__(
        self,
        loss: nn.Module,
        groups: Mapping[str, Group],
        target_updaters: Sequence[protocols.Updater | tuple[protocols.Updater, int]] = (),
        *,
        compile: bool | Literal["auto"] = "auto",
        total_updates: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        check_choice("compile", compile, (True, False, "auto"))
        if not any(group.period == 1 for group in groups.values()):
            raise InputError("A Learner needs at least one group whose period is 1.")
        self.loss, self.groups = loss, dict(groups)
        self._targets = [
            TargetStep(*(item if isinstance(item, tuple) else (item, 1)))
            for item in target_updaters
        ]
        self._device = next(iter(groups.values())).parameters[0].device
        self._on_cpu = self._device.type == "cpu"
        self._in_order = adding_in_order if self._on_cpu else contextlib.nullcontext
        if cuda_graphs and self._device.type != "cuda":
            raise InputError("cuda_graphs needs the networks on a CUDA device.")
        scheduled = [g.optimizer for g in groups.values() if g.scheduler is not None]
        if cuda_graphs and not all(isinstance(x.defaults["lr"], Tensor) for x in scheduled):
            raise InputError("With cuda_graphs, a scheduled learning rate must be a tensor.")
        if compile is True and (reason := missing_compiler(self._device)):
            raise InputError(f"Cannot compile: {reason}. Install one, or set compile=false.")
        self._compile, self._cuda_graphs = compile, cuda_graphs
        self._compile_from = _first_compiled_update(compile, total_updates)
        self._cannot_compile = self._is_unrepeatable = False
        self._changed_at: int | None = None
        self.updates = 0
        self.compile_seconds = 0.0
        self._latest: dict[str, Tensor] = {}
        self._untrained: set[str] = set()
        self._watch = FiniteWatch(groups, self._device)
        self._total_updates = total_updates or 0
        self._first_coefficients = {name: x.clone() for name, x in self._coefficients().items()}
        self._forget_steps()
        distributed.broadcast(self._weights().values())

    def _forget_steps(self) -> None:
        self._steps: dict[tuple, tuple[Step, list[Guard]]] = {}
        self._adams: dict[str, TraceableAdam] = {}
        self._parameters, self._layers = list(self.loss.parameters()), list(self.loss.modules())
        self._census = self._take_census()
        for target in self._targets:
            target.find_tensors()

    def _take_census(self) -> TensorCensus:
        optimizers = (group.optimizer for group in self.groups.values())
        return TensorCensus(self.loss, optimizers, buffers=self.compiled or self._records)

    def _weights(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.loss.state_dict().items() if isinstance(v, Tensor)}

    def _coefficients(self) -> dict[str, Tensor]:
        """Numbers such as gamma, which come from the code and so are not in the loss's state."""
        stored = self._weights()
        buffers = nn.Module.named_buffers(self.loss)
        return {name: x for name, x in buffers if not x.ndim and name not in stored}

    @property
    def compiled(self) -> bool:
        """Whether the next update runs compiled."""
        is_possible = not (self._cannot_compile or self._is_unrepeatable)
        return self.updates >= self._compile_from and is_possible

    def update(self, batch: TensorDictBase) -> TensorDict:
        """Train on `batch`, without waiting for the device.

        Returns the losses that were trained, diagnostics, `grad_norm_<group>`, and the
        per-sample `td_error` if the loss writes one, all detached.
        """
        THREADS.mind_load()
        found = leaves(batch)
        tensors = list(found.values())
        if not (self._on_cpu and all(map(_IS_CPU, tensors))):
            tensors = [moved(x, self._device) for x in tensors]
        tensors = list(map(Tensor.contiguous, tensors))
        if self._census.has_changed or self.updates == self._compile_from:
            self._forget_steps()
        due, soft, others = self._plan()
        shape = (due, soft, batch.batch_size, *found, *map(_LAYOUT, tensors))
        with self._in_order():
            if (step := self._kept_step(shape, tensors)) is None:
                THREADS.plan(self.loss, batch.numel())
                layout = list(found), batch.batch_size
                trained = self._not_frozen(due)
                work = GradientPass(
                    self.loss, self.groups, trained, *layout, self._watch, self._untrained
                )
                step = self._new_step(shape, work, soft, tensors)
            totals, metrics = step(tensors)
        self.updates += 1
        for target in others:
            target.step()
        for name, total in totals.items():
            if isinstance(scheduler := self.groups[name].scheduler, ReduceLROnPlateau):
                scheduler.step(total)
            elif scheduler is not None:
                scheduler.step()
        if self.updates % DROP_PERIOD == 0:
            for group in self.groups.values():
                drop_vanishing_moments(group.optimizer)
        self._latest.update(metrics)
        return flat(metrics)

    def _plan(self) -> tuple[tuple[str, ...], tuple[TargetStep, ...], list[TargetStep]]:
        """The groups that are due, the soft and the other targets."""
        number, due = self.updates + 1, []
        soft: list[TargetStep] = []
        others: list[TargetStep] = []
        for name, group in self.groups.items():
            if not number % group.period:
                due.append(name)
        for target in self._targets:
            if not number % target.period:
                (soft if target.is_traceable else others).append(target)
        return tuple(due), tuple(soft), others

    def _not_frozen(self, due: Sequence[str]) -> list[str]:
        frozen = [name for name in due if not self.groups[name].parameters]
        if len(frozen) == len(due):
            raise InputError(
                f"Every parameter of {', '.join(due)} is frozen: nothing can be trained."
            )
        if frozen:
            warnings.warn(f"{', '.join(frozen)} is frozen, and does not train.", stacklevel=3)
        return [name for name in due if name not in frozen]

    def _signature(self, shape: tuple) -> tuple:
        adams = [TraceableAdam.variant(g.optimizer) for g in self.groups.values() if self.compiled]
        flags = *map(_TRAINING, self._layers), *map(_REQUIRES_GRAD, self._parameters)
        return shape, *adams, *flags

    def _kept_step(self, shape: tuple, tensors: list[Tensor]) -> Step | None:
        """The step that was made for such an update, if it still does what an eager one would."""
        step, guards = self._steps.get(self._signature(shape), (None, ()))
        try:
            for guard in guards:
                guard.check(tensors, self.updates + 1)
        except Changed as name:
            last, self._changed_at = self._changed_at, self.updates
            if last is not None and self.updates - last < BREAK_EVEN_UPDATES:
                self._give_up_graphs(f"{name} has changed, too soon after the last change")
            self._forget_steps()
            return None
        except Unrepeatable as reason:
            self._give_up_graphs(str(reason))
            return None
        return step

    def _new_step(
        self,
        shape: tuple,
        work: GradientPass,
        moving: Sequence[TargetStep],
        example: list[Tensor],
    ) -> Step:
        guards: list[Guard] = []
        compile = functools.partial(self._compiled, example, guards)
        optimizers = {name: group.optimizer for name, group in self.groups.items()}
        uncompiled = DistributedStep if distributed.world_size() > 1 else EagerStep
        step: Step
        try:
            if self.compiled and (missing := missing_compiler(self._device)):
                raise _CannotCompile(missing)
            is_whole = all(map(TraceableAdam.variant, optimizers.values()))
            if self.compiled and is_whole and uncompiled is EagerStep:
                self._adams = self._adams or {n: TraceableAdam(x) for n, x in optimizers.items()}
                step = CompiledStep(work, moving, self._adams, compile, self._graphed)
            else:
                step = uncompiled(work, moving, compile, self._graphed)
        except FirstCallDiffers:
            return uncompiled(work, moving, _as_it_is, _as_it_is)
        except Unrepeatable as reason:
            self._give_up_graphs(str(reason))
        except _CannotCompile as reason:
            if self._compile is True:
                raise RunError(f"Cannot compile the update ({reason}).") from reason.__cause__
            warnings.warn(f"Training without compilation, which is slower: {reason}.", stacklevel=1)
            self._cannot_compile = True
            self._forget_steps()
        else:
            self._steps[self._signature(shape)] = step, guards
            return step
        return self._new_step(shape, work, moving, example)

    def _give_up_graphs(self, reason: str) -> None:
        warnings.warn(
            f"Training without compilation, which is slower. A graph cannot follow the loss: "
            f"{reason}. Keep whatever changes in a buffer, and change that in place.",
            stacklevel=1,
        )
        self._is_unrepeatable = True
        self._forget_steps()

    def _compiled(
        self, example: list[Tensor], guards: list[Guard], function: Traceable[T]
    ) -> Traceable[T]:
        """`function`, compiled if that is due. If any graph will hold it, `guards` gets one."""
        if not self.compiled:
            if self._records:
                guards.append(Guard(self.loss, function, example))
            return function
        start = time.perf_counter()
        try:
            guards.append(guard := Guard(self.loss, function, example))
            compiled = compile_step(function, example, guard.written)
        except (InputError, FirstCallDiffers, Unrepeatable):
            raise
        except Exception as error:
            raise _CannotCompile(summary_of(error)) from error
        finally:
            self.compile_seconds += time.perf_counter() - start
        self._census = self._take_census()  # A loss may build parts of itself on first use.
        return compiled

    @property
    def _records(self) -> bool:
        return self._cuda_graphs and not self._is_unrepeatable

    def _graphed(self, function: Traceable[T]) -> Traceable[T]:
        return CudaGraphModule(function, device=self._device) if self._records else function

    def check_finite(self) -> None:
        """Raise `NonFiniteError` if a loss or gradient has ever been NaN or infinite."""
        self._watch.check()

    def metrics(self) -> dict[str, float]:
        """The latest value of every scalar metric. This waits for the device."""
        self.check_finite()
        for head in self.loss.modules() if self._steps else ():
            if isinstance(head, ValueHead):
                head.advise()
        metrics = {name: value.item() for name, value in self._latest.items() if value.ndim == 0}
        for name, group in self.groups.items():
            if group.scheduler is not None:
                metrics[f"lr_{name}"] = float(group.optimizer.param_groups[0]["lr"])
                if (
                    not metrics[f"lr_{name}"]
                    and self.updates + 2 * group.period < self._total_updates
                ):
                    message = f"The schedule has brought the learning rate of {name} to 0 early."
                    warnings.warn(f"{message} The remaining updates change nothing.", stacklevel=1)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The loss with its networks and targets, the optimisers and the counters."""
        self.check_finite()
        groups = self.groups.items()
        return {
            "loss": self._weights(),
            "optimizers": {n: optimizer_state(g.optimizer) for n, g in groups},
            "schedulers": {n: g.scheduler.state_dict() for n, g in groups if g.scheduler},
            "coefficients": {
                name: x
                for name, x in self._coefficients().items()
                if not torch.equal(x, self._first_coefficients.get(name, x))
            },
            "target_counters": [getattr(t.updater, "counter", None) for t in self._targets],
            "updates": self.updates,
            "compile_from": self._compile_from,
            "changed_at": self._changed_at,
            "is_unrepeatable": self._is_unrepeatable,
            # Copies, since a metric can be a view into a graph's pool of bytes.
            "latest": {name: value.clone() for name, value in self._latest.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, loss in list(self.loss.named_modules()):
            place = f"{name}._value_estimator.".lstrip(".")
            if isinstance(loss, LossModule) and any(x.startswith(place) for x in state["loss"]):
                loss.value_estimator  # noqa: B018  # TorchRL's losses make it on first use.
        # In place throughout, since compiled graphs and target updaters hold these tensors.
        own = self._weights()
        shapes = [{k: v.shape for k, v in weights.items()} for weights in (own, state["loss"])]
        if different := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
            raise InputError(f"The stored weights do not fit these networks: see {different[0]}.")
        for name, tensor in own.items():
            tensor.copy_(state["loss"][name])
        for name, value in state.get("coefficients", {}).items():
            self._coefficients()[name].copy_(value)
        for name, group in self.groups.items():
            load_optimizer_state(group.optimizer, state["optimizers"][name])
            if group.scheduler is not None and name in state.get("schedulers", ()):
                group.scheduler.load_state_dict(copy.deepcopy(state["schedulers"][name]))
        for target, counter in zip(self._targets, state["target_counters"], strict=True):
            if counter is not None:
                target.updater.counter = counter  # type: ignore[attr-defined]
        self.updates = state["updates"]
        self._watch.restart(self.updates)
        self._latest = {name: value.clone() for name, value in state["latest"].items()}
        self._changed_at = state.get("changed_at")
        self._is_unrepeatable = state.get("is_unrepeatable", False)
        if self._compile == "auto":
            self._compile_from = state["compile_from"]
            total, left = self._total_updates, self._total_updates - self.updates
            if math.isinf(self._compile_from) and min(total, 2 * left) >= BREAK_EVEN_UPDATES:
                self._compile_from = self.updates
                if self.updates:
                    warnings.warn(
                        "The run is now long enough to compile, which rounds differently. To equal "
                        "a run that never stopped, set compile to true or false in both.",
                        stacklevel=1,
                    )
        self._forget_steps()


def _as_it_is(function: Traceable[T]) -> Traceable[T]:
    return function


def _first_compiled_update(compile: bool | str, total_updates: int | None) -> float:
    if compile != "auto":
        return 0 if compile else math.inf
    if total_updates is None:
        return BREAK_EVEN_UPDATES
    return 0 if total_updates >= BREAK_EVEN_UPDATES else math.inf
