"""One graph for each kind of call, made when that pays and dropped when it no longer holds."""

import contextlib
import functools
import math
import operator
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trl_components.errors import InputError, RunError, check_choice
from trl_components.graphs import recording
from trl_components.graphs.adam import TraceableAdam
from trl_components.graphs.census import TensorCensus
from trl_components.graphs.compilation import compile_step, missing_compiler, summary_of
from trl_components.graphs.guard import Changed, FirstCallDiffers, Guard, Unrepeatable

S = TypeVar("S", covariant=True)
T = TypeVar("T")
Traceable = Callable[[list[Tensor]], T]
_REQUIRES_GRAD, _TRAINING = operator.attrgetter("requires_grad"), operator.attrgetter("training")

BREAK_EVEN_UPDATES = 8_000
"""About where the time that compiling saves a 2 x 256 SAC on a CPU has repaid a cold compile."""


class Wrap(Protocol):
    """Makes a function of tensors faster."""

    def __call__(self, function: Traceable[T]) -> Traceable[T]: ...


class Build(Protocol[S]):
    """Makes a step. `adams` stand for the optimisers, if those can step inside the graph."""

    def __call__(self, compile: Wrap, record: Wrap, adams: Mapping[str, TraceableAdam]) -> S: ...


class _CannotCompile(Exception):
    pass


class StepCache(Generic[S]):
    """Keeps the steps that update `network`. The arguments are those of `Learner`.

    Args:
        on_forget: called whenever the steps are dropped, since tensors may have been replaced.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizers: Mapping[str, Optimizer],
        device: torch.device,
        *,
        compile: bool | Literal["auto"],
        total_updates: int | None,
        cuda_graphs: bool,
        on_forget: Callable[[], None],
    ) -> None:
        check_choice("compile", compile, (True, False, "auto"))
        if cuda_graphs and not recording.can_record(device):
            raise InputError("cuda_graphs needs the networks on a CUDA device.")
        if compile is True and (reason := missing_compiler(device)):
            raise InputError(f"Cannot compile: {reason}. Install one, or set compile=false.")
        self._network, self._optimizers, self._device = network, optimizers, device
        self._compile, self._cuda_graphs, self._on_forget = compile, cuda_graphs, on_forget
        self._total_updates = total_updates or 0
        self._compile_from = _first_compiled_update(compile, total_updates)
        self._cannot_compile = self._is_unrepeatable = self._is_alone = False
        self._changed_at: int | None = None
        self.updates, self.compile_seconds = 0, 0.0
        self._forget()

    @property
    def compiled(self) -> bool:
        """Whether the next update runs compiled."""
        is_possible = not (self._cannot_compile or self._is_unrepeatable)
        return self.updates >= self._compile_from and is_possible

    @property
    def records(self) -> bool:
        return self._cuda_graphs and not self._is_unrepeatable

    @property
    def _has_graph(self) -> bool:
        return self.compiled or self.records

    def _forget(self) -> None:
        self._were_compiled = self.compiled
        self._steps: dict[Hashable, tuple[S, list[Guard]]] = {}
        self._trusted: dict[Hashable, S] = {}
        self._adams: dict[str, TraceableAdam] = {}
        self._weights = list(self._network.parameters())
        self._layers = list(self._network.modules())
        self._take_census()
        self._on_forget()

    def _take_census(self) -> None:
        self._census = TensorCensus(self._network, self._optimizers.values(), self._has_graph)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, no other code runs between updates, so a step is checked only once.

        After any that does run, call `doubt`.
        """
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            self.doubt()

    def doubt(self) -> None:
        self._trusted = {}

    def get(self, kind: Hashable, inputs: list[Tensor], build: Build[S]) -> S:
        """The step for the next update, which does what an eager one would."""
        if self.compiled != self._were_compiled:
            self._forget()
        if kind in self._trusted:
            return self._trusted[kind]
        if self._census.has_changed:
            self._forget()
        step, guards = self._steps.get(self._signature(kind), (None, []))
        if step is None or not self._holds(guards, inputs):
            self.doubt()
            return self._new_step(kind, inputs, build)
        if self._is_alone and self._adams and all(guard.sees_all for guard in guards):
            self._trusted[kind] = step
        return step

    def _signature(self, kind: Hashable) -> Hashable:
        adams = map(TraceableAdam.variant, self._optimizers.values() if self._has_graph else ())
        return kind, *adams, *map(_TRAINING, self._layers), *map(_REQUIRES_GRAD, self._weights)

    def _holds(self, guards: Sequence[Guard], inputs: list[Tensor]) -> bool:
        try:
            for guard in guards:
                guard.check(inputs, self.updates + 1)
        except Changed as name:
            last, self._changed_at = self._changed_at, self.updates
            if last is not None and self.updates - last < BREAK_EVEN_UPDATES:
                self._give_up(f"{name} has changed, too soon after the last change")
            self._forget()
        except Unrepeatable as reason:
            self._give_up(str(reason))
        else:
            return True
        return False

    def _new_step(self, kind: Hashable, example: list[Tensor], build: Build[S]) -> S:
        guards: list[Guard] = []
        optimizers = self._optimizers
        try:
            if self.compiled and (missing := missing_compiler(self._device)):
                raise _CannotCompile(missing)
            if not (self._has_graph and all(map(TraceableAdam.variant, optimizers.values()))):
                self._adams, self._steps = {}, {} if self._adams else self._steps
            elif not self._adams:
                self._adams = {name: TraceableAdam(x) for name, x in optimizers.items()}
                self._steps = {}
            compile = functools.partial(self._compiled, example, guards)
            step = build(compile, functools.partial(self._recorded, guards), self._adams)
        except FirstCallDiffers:
            return build(_as_it_is, _as_it_is, {})
        except Unrepeatable as reason:
            self._give_up(str(reason))
        except _CannotCompile as reason:
            if self._compile is True:
                raise RunError(f"Cannot compile the update ({reason}).") from reason.__cause__
            warnings.warn(f"Training without compilation, which is slower: {reason}.", stacklevel=1)
            self._cannot_compile = True
            self._forget()
        else:
            self._steps[self._signature(kind)] = step, guards
            return step
        return self._new_step(kind, example, build)

    def _give_up(self, reason: str) -> None:
        warnings.warn(
            f"Training without compilation, which is slower. A graph cannot follow the loss: "
            f"{reason}. Keep whatever changes in a buffer, and change that in place.",
            stacklevel=1,
        )
        self._is_unrepeatable = True
        self._forget()

    def _compiled(
        self, example: list[Tensor], guards: list[Guard], function: Traceable[T]
    ) -> Traceable[T]:
        """`function`, compiled if that is due. If any graph will hold it, `guards` gets one."""
        if not self.compiled:
            if self.records:
                guards.append(Guard(self._network, function, example))
            return function
        start = time.perf_counter()
        try:
            guards.append(guard := Guard(self._network, function, example))
            compiled = compile_step(function, example, guard.written)
        except (InputError, FirstCallDiffers, Unrepeatable):
            raise
        except Exception as error:
            raise _CannotCompile(summary_of(error)) from error
        finally:
            self.compile_seconds += time.perf_counter() - start
        self._take_census()  # A network may build parts of itself on first use.
        return compiled

    def _recorded(self, guards: list[Guard], function: Traceable[T]) -> Traceable[T]:
        return recording.Recorded(function, guards[-1].written) if self.records else function

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "compile_from": self._compile_from,
            "changed_at": self._changed_at,
            "is_unrepeatable": self._is_unrepeatable,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self._changed_at = state["updates"], state.get("changed_at")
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
        self._forget()


def _as_it_is(function: Traceable[T]) -> Traceable[T]:
    return function


def _first_compiled_update(compile: bool | str, total_updates: int | None) -> float:
    if compile != "auto":
        return 0 if compile else math.inf
    if total_updates is None:
        return BREAK_EVEN_UPDATES
    return 0 if total_updates >= BREAK_EVEN_UPDATES else math.inf
