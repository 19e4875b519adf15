"""From a batch to clipped gradients, in functions of tensors that can be traced."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_components.errors import InputError, NonFiniteError
from trl_components.graphs.precision import in_bfloat16
from trl_components.process import distributed
from trl_components.tensordicts import Path, nested
from trl_components.training.groups import OTHER_LOSSES, Group

Metrics = dict[str, Tensor]


class Gradients(NamedTuple):
    by_group: dict[str, dict[int, Tensor]]
    """For each group that is due, the gradients by their place in `Group.parameters`."""
    totals: dict[str, Tensor]
    """For each group that is due, the sum of its losses."""
    metrics: Metrics


class NonFiniteUpdate(NonFiniteError):
    update = 0


class FiniteWatch:
    """Notes, on the device, the first update at which each loss or gradient was not finite."""

    def __init__(self, groups: Mapping[str, Group], device: torch.device) -> None:
        self._groups = list(groups)
        self._labels = [x for n, g in groups.items() for x in (g.label, f"The gradient of {n}")]
        self._first_bad = torch.zeros(len(self._labels), dtype=torch.long, device=device)
        self._count = torch.zeros((), dtype=torch.long, device=device)

    def note(self, totals: Mapping[str, Tensor], norms: Mapping[str, Tensor]) -> None:
        fine = next(iter(norms.values())).new_zeros(())
        values = [x.get(name, fine) for name in self._groups for x in (totals, norms)]
        self._count += 1
        newly_bad = ~torch.isfinite(torch.stack(values)) & (self._first_bad == 0)
        self._first_bad.copy_(torch.where(newly_bad, self._count, self._first_bad))

    def check(self) -> None:
        found = [(update, slot) for slot, update in enumerate(self._first_bad.tolist()) if update]
        if found:
            # A bad loss explains a bad gradient, so at the same update it is named first.
            update, slot = min(found, key=lambda item: (item[0], item[1] % 2))
            error = NonFiniteUpdate(f"{self._labels[slot]} is not finite at update {update:,}.")
            error.update = update
            raise error

    def restart(self, updates: int) -> None:
        self._count.fill_(updates)
        self._first_bad.zero_()


class GradientPass:
    """The gradients of the groups that are `due`, for batches of one layout.

    The layers `half` multiply in bfloat16.
    """

    def __init__(
        self,
        loss: nn.Module,
        groups: Mapping[str, Group],
        due: Sequence[str],
        keys: Sequence[Path],
        batch_size: torch.Size,
        watch: FiniteWatch,
        untrained: set[str],
        half: Sequence[nn.Module] = (),
    ) -> None:
        self.loss, self.watch, self._half = loss, watch, half
        self.groups = {name: groups[name] for name in due}
        self._named = {key for group in groups.values() for key in group.keys}
        self._keys, self._batch_size, self._untrained = keys, batch_size, untrained
        self._is_first = True

    @torch.enable_grad()
    def compute(self, tensors: list[Tensor]) -> Gradients:
        batch = nested(dict(zip(self._keys, tensors, strict=True)), self._batch_size)
        with in_bfloat16(self._half, tensors[0].device):
            outputs = {k: x for k, x in self.loss(batch).items() if isinstance(x, Tensor)}
        others = [key for key in outputs if key.startswith("loss") and key not in self._named]
        others = _without_total(others, outputs)
        if OTHER_LOSSES not in self._named:
            self._warn_of([key for key in others if outputs[key].requires_grad])
        result, trained = Gradients({}, {}, {}), set()
        for name, group in self.groups.items():
            keys = [x for key in group.keys for x in (others if key == OTHER_LOSSES else [key])]
            total = _total(keys, outputs)
            result.by_group[name], result.totals[name] = (
                _gradients(name, group, total),
                total.detach(),
            )
            trained.update(keys)
            if self._is_first:
                self._warn_of_misplaced(name, result.by_group[name], outputs)
        self._is_first = False
        # Leaving out the losses that are not due lets the compiler drop their work.
        shown = (key for key in outputs if key in trained or not key.startswith("loss"))
        result.metrics.update({key: outputs[key].detach() for key in shown})
        priority_key = getattr(getattr(self.loss, "tensor_keys", None), "priority", "td_error")
        if (priority := batch.get(priority_key, None)) is not None:
            result.metrics["td_error"] = priority.detach()
        return result

    def _warn_of(self, keys: list[str]) -> None:
        if new := [key for key in keys if key not in self._untrained]:
            self._untrained.update(new)
            warnings.warn(
                f"The loss gives {', '.join(new)}, which no Group names, so it is neither trained "
                "nor logged. Add it to a Group, or in a recipe to the loss's out_keys or roles.",
                stacklevel=1,
            )

    def _warn_of_misplaced(self, name: str, found: Container[int], outputs: Metrics) -> None:
        """Of parameters that only another group's loss reaches, so that they never move."""
        group = self.groups[name]
        left = [p for place, p in enumerate(group.parameters) if place not in found]
        for key in sorted(self._named.intersection(outputs).difference(group.keys)) if left else ():
            reached = _gradients_of(outputs[key].sum(), left)
            missed = {p for p, gradient in zip(left, reached, strict=True) if gradient is not None}
            names = [n for n, p in nn.Module.named_parameters(self.loss) if p in missed]
            if new := [n for n in names if n not in self._untrained]:
                self._untrained.update(new)
                warnings.warn(
                    f"Nothing trains {', '.join(new)}: {key} depends on it, but it belongs to the "
                    f"optimiser of {name!r}, which does not follow {key}. Move it into the network "
                    f"that {key} trains, or freeze it.",
                    stacklevel=1,
                )

    def clip(self, gradients: Gradients) -> Gradients:
        """Measure and clip the gradients, and note any that are not finite."""
        clipped, norms = {}, {}
        for name, each in gradients.by_group.items():
            norms[name] = torch.stack([torch.linalg.vector_norm(g) for g in each.values()]).norm()
            clipped[name], limit = each, self.groups[name].clip
            if limit is not None:
                factor = (limit / (norms[name] + 1e-6)).clamp(max=1.0)
                clipped[name] = {place: g * factor for place, g in each.items()}
        self.watch.note(gradients.totals, norms)
        metrics = gradients.metrics | {f"grad_norm_{name}": x for name, x in norms.items()}
        return Gradients(clipped, gradients.totals, metrics)


def average(gradients: Gradients, statistics: Sequence[Tensor]) -> Gradients:
    """Average gradients, scalar metrics and, in place, `statistics` over the processes."""
    scalars = {k: x for k, x in gradients.metrics.items() if x.ndim == 0 and x.is_floating_point()}
    shared: list[dict] = [*gradients.by_group.values(), gradients.totals, scalars]
    means = iter(distributed.average([*statistics, *(x for each in shared for x in each.values())]))
    for statistic in statistics:
        statistic.copy_(next(means))
    by_group = {n: {i: next(means) for i in each} for n, each in gradients.by_group.items()}
    totals, scalars = ({key: next(means) for key in each} for each in (gradients.totals, scalars))
    return Gradients(by_group, totals, gradients.metrics | scalars)


def _without_total(keys: list[str], outputs: Iterable[str]) -> list[str]:
    """Beside `loss_*` outputs, a bare `loss` is their sum."""
    has_parts = any(key.startswith("loss_") for key in outputs)
    return [key for key in keys if key != "loss" or not has_parts]


def _total(keys: list[str], outputs: Metrics) -> Tensor:
    for key in keys or ["loss"]:
        if key not in outputs:
            raise InputError(f"The loss has no output {key!r}. It gave {list(outputs)}.")
        if outputs[key].numel() != 1:
            raise InputError(f"{key} must be one number. Use reduction='mean' or 'sum'.")
    return torch.stack([outputs[key].reshape(()) for key in keys]).sum()


def _gradients_of(total: Tensor, parameters: list[Tensor]) -> Sequence[Tensor | None]:
    if not total.requires_grad:
        return [None] * len(parameters)
    return torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)


def _gradients(name: str, group: Group, total: Tensor) -> dict[int, Tensor]:
    parameters = group.parameters
    found = _gradients_of(total, parameters)
    # Fused optimisers pair a parameter with its gradient by position in memory.
    gradients = {
        place: g if g.stride() == p.stride() else torch.empty_like(p).copy_(g)
        for place, (p, g) in enumerate(zip(parameters, found, strict=True))
        if g is not None
    }
    if not gradients:
        raise InputError(f"{group.label} reaches no parameter of the optimiser of {name!r}.")
    return gradients
