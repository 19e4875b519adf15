"""Adam as plain tensor operations, so that its step compiles into the update's graph."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class TraceableAdam:
    """Steps the state of a torch `Adam` or `AdamW`, which stays the owner of that state.

    A call to `Optimizer.step` costs more than its arithmetic for small networks.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        device = optimizer.param_groups[0]["params"][0].device
        self._values: list[tuple] = []
        # In double precision: in float32, 1 - 0.999 is already wrong in the fifth digit.
        shape = (len(optimizer.param_groups), 5)
        self._options = torch.zeros(shape, dtype=torch.float64, device=device)
        self._held: dict[Tensor, dict[str, Tensor]] = {}
        self._seen: Sequence[object] = ()
        self.refresh()

    @staticmethod
    def variant(optimizer: Optimizer) -> tuple[bool, ...] | None:
        """What a trace holds of the options. None if `step()` must be called, as for a hook."""
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        hooks = hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        # A scheduler wraps step() only to see that it was called.
        wrapped = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
        if type(optimizer) not in (Adam, AdamW) or wrapped or hooks:
            return None
        is_plain = all(
            not (group["amsgrad"] or group["maximize"])
            and not any(isinstance(x, Tensor) for x in (group["lr"], *group["betas"]))
            # Otherwise torch keeps the step count of a GPU parameter on the host.
            and (group["params"][0].is_cpu or group["fused"] or group["capturable"])
            for group in optimizer.param_groups
        )
        decays = tuple(group["decoupled_weight_decay"] for group in optimizer.param_groups)
        return decays if is_plain else None

    def options(self) -> list[tuple]:
        """The numbers that a step reads, for each of the optimiser's groups."""
        groups = self._optimizer.param_groups
        return [(g["lr"], *g["betas"], g["eps"], g["weight_decay"]) for g in groups]

    def table_of(self, steps: Sequence[list[tuple]]) -> Tensor:
        """The `options` of several steps, on the device. Give each row to `use`, in order."""
        self._values = steps[-1]
        return torch.tensor(steps, dtype=torch.float64).to(self._options.device, non_blocking=True)

    def use(self, row: Tensor) -> None:
        self._options.copy_(row)

    def refresh(self) -> None:
        """Hand the graph any change of the options, and any state that was cleared or replaced."""
        optimizer = self._optimizer
        optimizer._opt_called = True  # type: ignore[attr-defined]
        if (values := self.options()) != self._values:
            self._values = values
            self._options.copy_(torch.tensor(values, dtype=torch.float64), non_blocking=True)
        listed = self._listed()
        if len(listed) == len(self._seen) and all(map(operator.is_, listed, self._seen)):
            return
        for parameter, held in self._held.items():
            found = optimizer.state[parameter]
            if len(found) != len(held) or not all(map(operator.is_, found.values(), held.values())):
                for name, tensor in held.items():
                    tensor.copy_(torch.as_tensor(found.get(name, 0)))
                optimizer.state[parameter] = dict(held)
        self._seen = self._listed()

    def _listed(self) -> list[Tensor]:
        return list(itertools.chain(*map(dict.values, self._optimizer.state.values())))

    def create_state(self) -> None:
        """Create any that is missing, as torch would."""
        for group in self._optimizer.param_groups:
            for parameter in filter(lambda p: p.requires_grad, group["params"]):
                if parameter not in self._held:
                    self._held[parameter] = {
                        "step": torch.zeros((), device=parameter.device),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }
        self._seen = [None]
        self.refresh()

    @torch.no_grad()
    def step(self, gradients: dict[Tensor, Tensor]) -> None:
        for group, options in zip(self._optimizer.param_groups, self._options, strict=True):
            parameters = [parameter for parameter in group["params"] if parameter in gradients]
            if not parameters:
                continue
            states = [self._held[parameter] for parameter in parameters]
            lr, beta1, beta2, eps, decay = options
            counts = torch.stack([state["step"] for state in states]) + 1
            sizes = lr / (1 - beta1 ** counts.double())
            corrections = (1 - beta2 ** counts.double()) ** -0.5
            constants = torch.stack([1 - beta1, 1 - beta2, eps, 1 - lr * decay, decay])
            # Concatenating makes the compiler store these, not work them out for every weight.
            scalars = torch.cat([constants, sizes, corrections]).float()
            scalars = torch.cat([scalars, counts])
            rate1, rate2, eps, shrink, decay = scalars[:5]
            each = zip(parameters, states, scalars[5:].view(3, -1).T, strict=True)
            for parameter, state, (size, correction, count) in each:
                weight, gradient = parameter, gradients[parameter]
                if group["decoupled_weight_decay"]:
                    weight = weight * shrink
                else:
                    gradient = gradient + decay * weight
                mean = state["exp_avg"] + rate1 * (gradient - state["exp_avg"])
                square = state["exp_avg_sq"] + rate2 * (gradient.square() - state["exp_avg_sq"])
                parameter.copy_(weight - size * mean / (square.sqrt() * correction + eps))
                state["exp_avg"].copy_(mean)
                state["exp_avg_sq"].copy_(square)
                state["step"].copy_(count)
