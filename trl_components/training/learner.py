"""The Learner: one gradient update of any LossModule."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn

from trl_components import distributed
from trl_components.errors import InputError, NonFiniteError, RunError, check_choice
from trl_components.training.adam import TraceableAdam
from trl_components.training.compilation import Step, compile_step, missing_compiler
from trl_components.training.gradients import GradientPass, Group
from trl_components.training.optimizer_state import (
    DROP_PERIOD,
    drop_vanishing_moments,
    load_optimizer_state,
    optimizer_state,
)
from trl_components.training.targets import TargetStep

BREAK_EVEN_UPDATES = 8_000
"""About where the time that compiling saves a 2 x 256 SAC on a CPU has repaid a cold compile."""


class NonFiniteUpdate(NonFiniteError):
    update = 0


class Learner:
    """Owns optimisers, clipping, delayed updates, target updates and compilation.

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
        total_updates: the planned number, for "auto". Without it, "auto" compiles once the run
            has proved long.
        cuda_graphs: replay each update as a CUDA graph. Optimisers must be `capturable`, and a
            scheduled learning rate must be a tensor.
    """

    def __init__(
        self,
        loss: nn.Module,
        groups: Mapping[str, Group],
        target_updaters: Sequence[Any] = (),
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
        if cuda_graphs and self._device.type != "cuda":
            raise InputError("cuda_graphs needs the networks on a CUDA device.")
        if compile is True and (reason := missing_compiler(self._device)):
            raise InputError(f"Cannot compile: {reason}. Install one, or set compile=false.")
        self._compile, self._cuda_graphs = compile, cuda_graphs
        self._compile_from = _first_compiled_update(compile, total_updates)
        self._parameters = list(loss.parameters())
        self._cannot_compile = False
        self.updates = 0
        self.compile_seconds = 0.0
        self._steps: dict[tuple, tuple[GradientPass, Step, list[TargetStep]]] = {}
        self._adams: dict[str, TraceableAdam] = {}
        self._latest: dict[str, Tensor] = {}
        # One slot for each group's losses and one for its gradient.
        self._watched = [x for n, g in groups.items() for x in (g.label, f"The gradient of {n}")]
        self._first_bad = torch.zeros(len(self._watched), dtype=torch.long, device=self._device)
        self._count = torch.zeros((), dtype=torch.long, device=self._device)
        distributed.broadcast(self._weights().values())

    def _weights(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.loss.state_dict().items() if isinstance(v, Tensor)}

    @property
    def compiled(self) -> bool:
        """Whether the next update runs compiled."""
        return self.updates >= self._compile_from and not self._cannot_compile

    def update(self, batch: TensorDictBase) -> TensorDict:
        """Train on `batch`, without waiting for the device.

        Returns the losses that were trained, diagnostics, `grad_norm_<group>`, and the
        per-sample `td_error` if the loss writes one, all detached.
        """
        keys, tensors = [], []
        for key, value in batch.items(True, True):
            if isinstance(value, Tensor):
                keys.append(key)
                tensors.append(value.to(self._device, non_blocking=value.is_cpu).contiguous())
        due = tuple(n for n, group in self.groups.items() if (self.updates + 1) % group.period == 0)
        trainable = tuple(parameter.requires_grad for parameter in self._parameters)
        layout = [(tensor.shape, tensor.dtype) for tensor in tensors]
        moving = tuple(t for t in self._targets if (self.updates + 1) % t.period == 0)
        signature = (
            due,
            *(target for target in moving if target.is_traceable),
            self.compiled,
            self.loss.training,
            trainable,
            batch.batch_size,
            *keys,
            *layout,
        )
        if signature not in self._steps:
            gradient_pass = GradientPass(self.loss, self.groups, due, keys, batch.batch_size)
            self._steps[signature] = gradient_pass, *self._build(gradient_pass, moving, tensors)
        gradient_pass, step, inside = self._steps[signature]
        for adam in self._adams.values():
            adam.refresh()
        for target in inside:
            target.refresh()
        outputs = step(tensors)
        self.updates += 1
        for target in moving:
            if target not in inside:
                target.step()
        if self.updates % DROP_PERIOD == 0:
            for group in self.groups.values():
                drop_vanishing_moments(group.optimizer)
        metrics = dict(zip(gradient_pass.metric_names, outputs, strict=True))
        self._latest.update(metrics)
        return TensorDict(metrics)

    def _build(
        self, gradient_pass: GradientPass, moving: Sequence[TargetStep], example: list[Tensor]
    ) -> tuple[Step, list[TargetStep]]:
        """The update, and the targets that it moves by itself."""
        inside: list[TargetStep] = []

        def finish(computed: list[Tensor]) -> list[Tensor]:
            return gradient_pass.finish(computed, self._watch)

        def whole(tensors: list[Tensor], adams: Mapping[str, TraceableAdam]) -> list[Tensor]:
            metrics = gradient_pass.apply(finish(gradient_pass.compute(tensors)), adams)
            for target in inside:
                target.traceable_step()
            return metrics

        step: Step | None
        if distributed.world_size() > 1:
            # The all-reduce stands between the graph and clipping.
            local = self._compiled(gradient_pass.compute, example) or gradient_pass.compute
            step = lambda x: gradient_pass.apply(finish(gradient_pass.average(local(x))))  # noqa: E731
        elif self.compiled and (adams := self._traceable_adams()):
            inside += [target for target in moving if target.is_traceable]
            state = [tensor for adam in adams.values() for tensor in adam.state()]
            state += [tensor for target in inside for tensor in target.state()]
            step = self._compiled(lambda x: whole(x, adams), example, state)
        else:
            graph = self._compiled(lambda x: finish(gradient_pass.compute(x)), example)
            step = graph and (lambda x: gradient_pass.apply(graph(x)))
        step = step or (lambda x: whole(x, {}))
        return (CudaGraphModule(step, device=self._device) if self._cuda_graphs else step), inside

    def _traceable_adams(self) -> dict[str, TraceableAdam]:
        """One for each group, or none."""
        optimizers = {name: group.optimizer for name, group in self.groups.items()}
        if not self._adams and all(map(TraceableAdam.supports, optimizers.values())):
            self._adams = {name: TraceableAdam(each) for name, each in optimizers.items()}
        return self._adams

    def _compiled(self, step: Step, example: list[Tensor], state: Sequence = ()) -> Step | None:
        """`step` compiled, or None if it is to stay eager. It may change `state`."""
        if not self.compiled:
            return None
        start = time.perf_counter()
        reason = missing_compiler(self._device)
        if reason is None:
            try:
                state = [*state, *self.loss.buffers(), self._first_bad, self._count]
                return compile_step(step, example, state)
            except InputError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                if self._compile is True:
                    raise RunError(f"Cannot compile the update ({reason}).") from error
            finally:
                self.compile_seconds += time.perf_counter() - start
        warnings.warn(f"Training without compilation, which is slower: {reason}.", stacklevel=4)
        self._cannot_compile = True
        return None

    def _watch(self, values: Tensor) -> None:
        """Note, on the device, the first update at which each watched value was not finite."""
        self._count += 1
        newly_bad = ~torch.isfinite(values) & (self._first_bad == 0)
        self._first_bad.copy_(torch.where(newly_bad, self._count, self._first_bad))

    def check_finite(self) -> None:
        """Raise `NonFiniteError` if a loss or gradient has ever been NaN or infinite."""
        found = [(update, slot) for slot, update in enumerate(self._first_bad.tolist()) if update]
        if found:
            # A bad loss explains a bad gradient, so at the same update it is named first.
            update, slot = min(found, key=lambda item: (item[0], item[1] % 2))
            error = NonFiniteUpdate(f"{self._watched[slot]} is not finite at update {update:,}.")
            error.update = update
            raise error

    def metrics(self) -> dict[str, float]:
        """The latest value of every scalar metric. This waits for the device."""
        self.check_finite()
        return {name: value.item() for name, value in self._latest.items() if value.ndim == 0}

    def state_dict(self) -> dict[str, Any]:
        """The loss with its networks and targets, the optimisers and the counters."""
        self.check_finite()
        return {
            "loss": self._weights(),
            "optimizers": {n: optimizer_state(g.optimizer) for n, g in self.groups.items()},
            "target_counters": [getattr(t.updater, "counter", None) for t in self._targets],
            "updates": self.updates,
            "compile_from": self._compile_from,
            "latest": dict(self._latest),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # In place throughout, since compiled graphs and target updaters hold these tensors.
        own = self._weights()
        shapes = [{k: v.shape for k, v in weights.items()} for weights in (own, state["loss"])]
        if different := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
            raise InputError(f"The stored weights do not fit these networks: see {different[0]}.")
        for name, tensor in own.items():
            tensor.copy_(state["loss"][name])
        for name, group in self.groups.items():
            load_optimizer_state(group.optimizer, state["optimizers"][name])
        for target, counter in zip(self._targets, state["target_counters"], strict=True):
            if counter is not None:
                target.updater.counter = counter
        self.updates = state["updates"]
        self._count.fill_(self.updates)
        self._first_bad.zero_()
        self._latest = {name: value.clone() for name, value in state["latest"].items()}
        if self._compile == "auto":
            self._compile_from = state["compile_from"]
        self._steps.clear()  # The optimisers have new state tensors.


def _first_compiled_update(compile: bool | str, total_updates: int | None) -> float:
    if compile != "auto":
        return 0 if compile else math.inf
    if total_updates is None:
        return BREAK_EVEN_UPDATES
    return 0 if total_updates >= BREAK_EVEN_UPDATES else math.inf
