"""The ways to make one update: eager, compiled, and distributed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trl_components import protocols
from trl_components.graphs.adam import TraceableAdam
from trl_components.graphs.cache import Wrap
from trl_components.modules.heads import ValueHead
from trl_components.modules.norms import KNOWN_NORMS
from trl_components.training.gradients import GradientPass, Gradients, Metrics, average
from trl_components.training.targets import Following


class Outcome(NamedTuple):
    totals: dict[str, Tensor]
    metrics: Metrics


class Step:
    """An update from a batch's tensors: gradients, optimisers, and soft target updates."""

    def __init__(self, work: GradientPass, targets: Sequence[Following]) -> None:
        self._work, self._targets = work, targets
        self._parameters = {name: group.parameters for name, group in work.groups.items()}
        constrained = [x for x in work.loss.modules() if isinstance(x, protocols.Constrained)]
        self._constrained = [
            module
            for module in constrained
            if any(set(own) & set(module.parameters()) for own in self._parameters.values())
        ]

    def __call__(self, tensors: list[Tensor]) -> Outcome:
        raise NotImplementedError

    def _step_optimizers(self, gradients: Gradients) -> Outcome:
        for name, each in gradients.by_group.items():
            for place, parameter in enumerate(self._parameters[name]):
                parameter.grad = each.get(place)
            self._work.groups[name].optimizer.step()
            for parameter in self._parameters[name]:
                parameter.grad = None
        self._project()
        return Outcome(gradients.totals, gradients.metrics)

    @torch.no_grad()
    def _project(self) -> None:
        for module in self._constrained:
            module.project_weights()

    def _move_targets(self, outcome: Outcome) -> Outcome:
        for target in self._targets:
            target.step()
        return outcome


class EagerStep(Step):
    """torch's optimisers step on gradients that `compile` may have made faster."""

    def __init__(
        self, work: GradientPass, targets: Sequence[Following], compile: Wrap, graph: Wrap
    ) -> None:
        super().__init__(work, targets)
        self._gradients = graph(compile(lambda tensors: work.clip(work.compute(tensors))))

    def __call__(self, tensors: list[Tensor]) -> Outcome:
        return self._move_targets(self._step_optimizers(self._gradients(tensors)))


class CompiledStep(Step):
    """The gradients, Adam and the soft target updates, as one graph."""

    def __init__(
        self,
        work: GradientPass,
        targets: Sequence[Following],
        adams: Mapping[str, TraceableAdam],
        compile: Wrap,
        graph: Wrap,
    ) -> None:
        super().__init__(work, targets)
        self.adams = {name: adams[name] for name in work.groups}
        self._inside: list[TraceableAdam | Following] = [*self.adams.values(), *targets]
        for adam in self.adams.values():
            adam.create_state()
        self.update = graph(compile(self._whole))

    def _whole(self, tensors: list[Tensor]) -> Outcome:
        gradients = self._work.clip(self._work.compute(tensors))
        for name, each in gradients.by_group.items():
            self.adams[name].step({self._parameters[name][i]: g for i, g in each.items()})
        self._project()
        for target in self._targets:
            target.traceable_step()
        return Outcome(gradients.totals, gradients.metrics)

    def refresh(self) -> None:
        for part in self._inside:
            part.refresh()

    def __call__(self, tensors: list[Tensor]) -> Outcome:
        self.refresh()
        return self.update(tensors)


class DistributedStep(Step):
    """The all-reduce stands between the local gradients and clipping, outside any graph."""

    def __init__(
        self, work: GradientPass, targets: Sequence[Following], compile: Wrap, graph: Wrap
    ) -> None:
        super().__init__(work, targets)
        self._local = graph(compile(work.compute))
        norms = [layer for layer in work.loss.modules() if isinstance(layer, KNOWN_NORMS)]
        self._statistics = [x for norm in norms for x in norm.buffers() if x.is_floating_point()]
        # A head's state, such as how far its support reaches, says what the shared weights mean.
        heads = [layer for layer in work.loss.modules() if isinstance(layer, ValueHead)]
        states = [x for head in heads for x in head.state_dict().values()]
        self._statistics += [x for x in states if x.is_floating_point()]

    def __call__(self, tensors: list[Tensor]) -> Outcome:
        gradients = self._work.clip(average(self._local(tensors), self._statistics))
        return self._move_targets(self._step_optimizers(gradients))
