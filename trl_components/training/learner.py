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

from trl_components import distributed, protocols
from trl_components.errors import InputError, RunError, check_choice
from trl_components.modules import ValueHead
from trl_components.modules.base import is_tracing
from trl_components.tensordicts import flat, leaves, moved
from trl_components.training.adam import TraceableAdam
from trl_components.training.compilation import (
    TensorCensus,
    buffers_kept_in_place,
    compile_step,
    missing_compiler,
)
from trl_components.training.gradients import FiniteWatch, GradientPass
from trl_components.training.groups import Group
from trl_components.training.optimizer_state import (
    DROP_PERIOD,
    drop_vanishing_moments,
    load_optimizer_state,
    optimizer_state,
)
from trl_components.training.python_values import PythonValues, host_draws
from trl_components.training.steps import CompiledStep, DistributedStep, EagerStep, Step, Traceable
from trl_components.training.targets import TargetStep
from trl_components.training.threads import THREADS, adding_in_order

T = TypeVar("T")
_IS_CPU, _REQUIRES_GRAD = operator.attrgetter("is_cpu"), operator.attrgetter("requires_grad")
_LAYOUT, _TRAINING = operator.attrgetter("shape", "dtype"), operator.attrgetter("training")
_HOW_TO_CHANGE = "keep it in a buffer, and change that in place"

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
            if compiling is impossible. Compiling freezes the loss's Python values, so anything
            scheduled must be a tensor that is changed in place. Learning rates are not frozen.
            If a plain attribute changes all the same, "auto" turns eager, and True warns.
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
        self._cannot_compile = False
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
        self._steps: dict[tuple, Step] = {}
        self._adams: dict[str, TraceableAdam] = {}
        self._parameters, self._layers = list(self.loss.parameters()), list(self.loss.modules())
        self._frozen: PythonValues | None = None
        self._census = self._take_census()
        for target in self._targets:
            target.find_tensors()

    def _take_census(self) -> TensorCensus:
        optimizers = (group.optimizer for group in self.groups.values())
        return TensorCensus(self.loss, optimizers, buffers=self.compiled or self._cuda_graphs)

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
        return self.updates >= self._compile_from and not self._cannot_compile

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
        if self._frozen is not None and (name := self._frozen.changed()):
            self._notice_change(name)
        due, soft, others = self._plan()
        signature = (
            due,
            soft,
            batch.batch_size,
            *map(_TRAINING, self._layers),
            *map(_REQUIRES_GRAD, self._parameters),
            *found,
            *map(_LAYOUT, tensors),
        )
        step = self._steps.get(signature)
        if step is None:
            THREADS.plan(self.loss, batch.numel())
            layout = list(found), batch.batch_size
            trained = self._not_frozen(due)
            work = GradientPass(
                self.loss, self.groups, trained, *layout, self._watch, self._untrained
            )
            with self._in_order():
                step = self._steps[signature] = self._build(work, soft, tensors)
        with self._in_order():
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

    def _build(
        self, work: GradientPass, moving: Sequence[TargetStep], example: list[Tensor]
    ) -> Step:
        compile = functools.partial(self._compiled, example)
        optimizers = {name: group.optimizer for name, group in self.groups.items()}
        try:
            if self.compiled and (missing := missing_compiler(self._device)):
                raise _CannotCompile(missing)
            if distributed.world_size() > 1:
                return DistributedStep(work, moving, compile, self._graphed)
            if self.compiled and all(map(TraceableAdam.supports, optimizers.values())):
                self._adams = self._adams or {n: TraceableAdam(x) for n, x in optimizers.items()}
                return CompiledStep(work, moving, self._adams, compile, self._graphed)
            return EagerStep(work, moving, compile, self._graphed)
        except _CannotCompile as reason:
            if self._compile is True:
                raise RunError(f"Cannot compile the update ({reason}).") from reason.__cause__
            self._turn_eager(str(reason))
            return self._build(work, moving, example)

    def _turn_eager(self, reason: str) -> None:
        warnings.warn(f"Training without compilation, which is slower: {reason}.", stacklevel=1)
        self._cannot_compile = True
        self._forget_steps()

    def _notice_change(self, name: str) -> None:
        reason, self._frozen = f"{name} has changed; {_HOW_TO_CHANGE}", None
        if self._compile is True:
            _warn_of_frozen(reason)
        else:
            self._turn_eager(reason)

    def _watched(self, function: Traceable[T]) -> Traceable[T]:
        """`function`, which when traced objects to Python that a graph would not repeat."""

        def watched(tensors: list[Tensor]) -> T:
            if not is_tracing():  # The call before the trace may set things up.
                return function(tensors)
            values, draws = PythonValues(self.loss), host_draws(self.loss)
            result = function(tensors)
            if name := values.changed():
                reason = f"the loss changes {name} at each call; {_HOW_TO_CHANGE}"
            elif host_draws(self.loss) != draws:
                reason = "the loss draws random numbers from Python or NumPy; draw them from torch"
            else:
                return result
            if self._compile is not True:
                raise _CannotCompile(reason)
            _warn_of_frozen(reason)
            return result

        return watched

    def _compiled(
        self, example: list[Tensor], function: Traceable[T], state: Sequence[Tensor] = ()
    ) -> Traceable[T]:
        if not self.compiled:
            return function
        start, before = time.perf_counter(), PythonValues(self.loss)
        try:
            changed = [*state, *self.loss.buffers(), *self._watch.state()]
            with buffers_kept_in_place(self.loss):
                compiled = compile_step(self._watched(function), example, changed)
        except _CannotCompile:
            before.restore()
            raise
        except InputError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise _CannotCompile(f"{type(error).__name__}: {first_line}") from error
        finally:
            self.compile_seconds += time.perf_counter() - start
        self._census = self._take_census()  # A loss may build parts of itself on first use.
        self._frozen = PythonValues(self.loss)
        return compiled

    def _graphed(self, function: Traceable[T], state: Sequence[Tensor] = ()) -> Traceable[T]:
        return CudaGraphModule(function, device=self._device) if self._cuda_graphs else function

    def check_finite(self) -> None:
        """Raise `NonFiniteError` if a loss or gradient has ever been NaN or infinite."""
        self._watch.check()

    def metrics(self) -> dict[str, float]:
        """The latest value of every scalar metric. This waits for the device."""
        self.check_finite()
        for head in self.loss.modules():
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


def _warn_of_frozen(reason: str) -> None:
    message = f"The compiled update goes on with the value that it was traced with: {reason}."
    warnings.warn(message, stacklevel=1)


def _first_compiled_update(compile: bool | str, total_updates: int | None) -> float:
    if compile != "auto":
        return 0 if compile else math.inf
    if total_updates is None:
        return BREAK_EVEN_UPDATES
    return 0 if total_updates >= BREAK_EVEN_UPDATES else math.inf
