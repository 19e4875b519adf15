"""From a batch to clipped gradients, as functions of flat tensor lists that can be traced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from trl_components import distributed
from trl_components.errors import InputError
from trl_components.spaces import Key
from trl_components.training.adam import TraceableAdam


@dataclass(frozen=True)
class Group:
    """The parameters of one optimiser, and the losses that train them.

    Args:
        loss_keys: the outputs of the loss to add up. Their gradient reaches only this group.
        optimizer: any torch optimiser that steps without a closure.
        period: step at every `period`-th update.
        clip: the largest gradient norm.
    """

    loss_keys: str | Sequence[str]
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    period: int = 1
    clip: float | None = None

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"period must be at least 1, not {self.period}.")
        if self.clip is not None and self.clip <= 0:
            raise InputError(f"clip must be positive, not {self.clip}.")
        if not self.parameters:
            raise InputError(f"The optimiser for {self.label} has no trainable parameter.")

    @property
    def parameters(self) -> list[Tensor]:
        return [p for g in self.optimizer.param_groups for p in g["params"] if p.requires_grad]

    @property
    def keys(self) -> list[str]:
        return [self.loss_keys] if isinstance(self.loss_keys, str) else list(self.loss_keys)

    @property
    def label(self) -> str:
        return " + ".join(self.keys)


class GradientPass:
    """One update of the groups that are `due`, in three stages: compute, finish, apply.

    Each stage hands on one list: the gradients, and then the metrics.
    """

    def __init__(
        self,
        loss: nn.Module,
        groups: Mapping[str, Group],
        due: Sequence[str],
        keys: Sequence[Key],
        batch_size: torch.Size,
    ) -> None:
        self._loss, self._groups, self._due = loss, groups, due
        self._keys, self._batch_size = keys, batch_size
        # Both are known once compute() has run.
        self._reached: dict[str, list[Tensor]] = {}
        self._output_names: list[str] = []

    @property
    def metric_names(self) -> list[str]:
        return [*self._output_names, *(f"grad_norm_{name}" for name in self._due)]

    @property
    def gradient_count(self) -> int:
        return sum(len(parameters) for parameters in self._reached.values())

    @torch.enable_grad()
    def compute(self, tensors: list[Tensor]) -> list[Tensor]:
        batch = TensorDict(dict(zip(self._keys, tensors, strict=True)), self._batch_size)
        outputs = dict(self._loss(batch).items())
        gradients = []
        for name in self._due:
            gradients += self._gradients(name, outputs)
        trained = {key for name in self._due for key in self._groups[name].keys}
        # Leaving out the losses that are not due lets the compiler drop their work.
        metrics = {
            key: value.detach()
            for key, value in outputs.items()
            if isinstance(value, Tensor) and (key in trained or not key.startswith("loss"))
        }
        priority_key = getattr(getattr(self._loss, "tensor_keys", None), "priority", "td_error")
        if (priority := batch.get(priority_key, None)) is not None:
            metrics["td_error"] = priority.detach()
        self._output_names = list(metrics)
        return [*gradients, *metrics.values()]

    def _gradients(self, name: str, outputs: dict[str, Tensor]) -> list[Tensor]:
        group = self._groups[name]
        for key in group.keys:
            if key not in outputs:
                raise InputError(f"The loss has no output {key!r}. It gave {list(outputs)}.")
            if outputs[key].numel() != 1:
                raise InputError(f"{key} must be one number. Use reduction='mean' or 'sum'.")
        total = torch.stack([outputs[key].reshape(()) for key in group.keys]).sum()
        parameters = group.parameters
        found: Sequence[Tensor | None] = [None] * len(parameters)
        if total.requires_grad:
            found = torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)
        pairs = [(p, g) for p, g in zip(parameters, found, strict=True) if g is not None]
        if not pairs:
            raise InputError(f"{group.label} reaches no parameter of the optimiser of {name!r}.")
        self._reached[name] = [p for p, _ in pairs]
        # Fused optimisers pair a parameter with its gradient by position in memory.
        return [g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for p, g in pairs]

    def average(self, computed: list[Tensor]) -> list[Tensor]:
        """Average gradients and scalar metrics over the processes. Per-sample values stay local."""
        shared = [
            position
            for position, tensor in enumerate(computed)
            if position < self.gradient_count or (tensor.ndim == 0 and tensor.is_floating_point())
        ]
        means = dict(zip(shared, distributed.average([computed[i] for i in shared]), strict=True))
        return [means.get(position, tensor) for position, tensor in enumerate(computed)]

    def finish(self, computed: list[Tensor], watch: Callable[[Tensor], None]) -> list[Tensor]:
        """Measure and clip the gradients, and show `watch` each group's loss and gradient norm."""
        metrics = computed[self.gradient_count :]
        outputs = dict(zip(self._output_names, metrics, strict=True))
        clipped: list[Tensor] = []
        norms, watched = [], []
        for name, group in self._groups.items():
            if name not in self._due:
                watched += [computed[0].new_zeros(())] * 2
                continue
            gradients = computed[len(clipped) : len(clipped) + len(self._reached[name])]
            norm = torch.stack([torch.linalg.vector_norm(g) for g in gradients]).norm()
            if group.clip is not None:
                factor = (group.clip / (norm + 1e-6)).clamp(max=1.0)
                gradients = [g * factor for g in gradients]
            clipped += gradients
            norms.append(norm)
            watched += [torch.stack([outputs[key].sum() for key in group.keys]).sum(), norm]
        watch(torch.stack(watched))
        return [*clipped, *metrics, *norms]

    def apply(
        self, finished: list[Tensor], adams: Mapping[str, TraceableAdam] | None = None
    ) -> list[Tensor]:
        """Step the optimisers, or the `adams` that stand for them, and return the metrics."""
        remaining = iter(finished)
        for name, parameters in self._reached.items():
            gradients = {parameter: next(remaining) for parameter in parameters}
            if adams:
                adams[name].step(gradients)
                continue
            for parameter in self._groups[name].parameters:
                parameter.grad = gradients.get(parameter)
            self._groups[name].optimizer.step()
            for parameter in parameters:
                parameter.grad = None
        return list(remaining)
