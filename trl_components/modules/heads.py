"""Value heads: what a critic's outputs mean, and how they learn."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torchrl.objectives.utils import distance_loss

from trl_components import functional
from trl_components.errors import InputError, check_choice

Backup = Callable[[Tensor], Tensor]
"""Maps returns [..., M] from the next state to returns from this one: r + d z."""

LossFunction = Literal["l2", "l1", "smooth_l1"]


class ValueHead(nn.Module):
    """Base class. Implement `loss`, and `SACLoss` and `TD3Loss` train critics that have the head.

    A critic gives `size` outputs. Unless you override the other methods, they are equally likely
    returns, and the target is that of the member whose mean is lowest. A head has no parameters.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        if size < 1:
            raise InputError(f"A value head needs at least one output, not {size}.")
        self.size = size

    def value(self, outputs: Tensor) -> Tensor:
        """The expected return [...] of `outputs` [..., size]."""
        return outputs.mean(-1)

    def combine(self, outputs: Tensor) -> Tensor:
        """One set of outputs [..., M] from the target critics' [K, ..., size]."""
        lowest = self.value(outputs).argmin(0, keepdim=True).unsqueeze(-1)
        return outputs.gather(0, lowest.expand(*lowest.shape[:-1], self.size)).squeeze(0)

    def target(self, following: Tensor, backup: Backup) -> Tensor:
        """What `loss` compares with, from the combined outputs at the next state."""
        return backup(following)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The TD loss [K, ...] of each member's `outputs` [K, ..., size]."""
        raise NotImplementedError

    def diagnostics(self, following: Tensor, backup: Backup) -> dict[str, Tensor]:
        """Numbers [...] to log, from the arguments of `target`."""
        return {}

    def extra_repr(self) -> str:
        return f"size={self.size}"

    def advise(self) -> None:
        """Give any warnings. `Learner.metrics` calls this, so it may wait for the device."""


class ScalarHead(ValueHead):
    """One number, with a squared, absolute or Huber error."""

    def __init__(self, loss_function: LossFunction = "l2") -> None:
        super().__init__(1)
        check_choice("loss_function", loss_function, ("l2", "l1", "smooth_l1"))
        self.loss_function = loss_function

    def value(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def combine(self, outputs: Tensor) -> Tensor:
        return outputs.amin(0)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return distance_loss(outputs, target.expand_as(outputs), self.loss_function).squeeze(-1)


class CategoricalHead(ValueHead):
    """Logits over evenly spaced returns (Bellemare et al. 2017, arXiv:1707.06887).

    The loss is the cross-entropy to the next distribution, moved by the backup and projected.
    `outside_support` is the share of the targets' mass that the support cut off.
    """

    support: Tensor
    reach: Tensor

    def __init__(self, atoms: int = 101, v_min: float = -5.0, v_max: float = 5.0) -> None:
        if atoms < 2 or v_min >= v_max:
            raise InputError("A support needs two atoms or more, and v_min < v_max.")
        super().__init__(atoms)
        self.v_min, self.v_max, self._advised = v_min, v_max, set[str]()
        self.register_buffer("support", torch.linspace(v_min, v_max, atoms), persistent=False)
        # The lowest and the highest expected target so far.
        self.register_buffer("reach", torch.tensor([float(v_min), v_max]), persistent=False)

    def value(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def target(self, following: Tensor, backup: Backup) -> Tensor:
        atoms = backup(self.support.expand_as(following))
        masses = following.softmax(-1)
        expected, (lowest, highest) = (atoms * masses).sum(-1).detach(), self.reach
        self.reach.copy_(
            torch.stack([lowest.minimum(expected.min()), highest.maximum(expected.max())])
        )
        return functional.project_categorical(atoms, masses, self.support)

    def extra_repr(self) -> str:
        return f"size={self.size}, v_min={self.v_min:g}, v_max={self.v_max:g}"

    def advise(self) -> None:
        """Warn if a target has been far outside the support, where all returns look the same."""
        (lowest, highest), margin = self.reach.tolist(), 0.1 * (self.v_max - self.v_min)
        sides = ("v_min", self.v_min, lowest), ("v_max", self.v_max, highest)
        for name, limit, value in sides:
            if abs(value - limit) > margin and name not in self._advised:
                self._advised.add(name)
                warnings.warn(
                    f"A return of {value:.4g} was cut to {name}={limit:g}, and the critic cannot "
                    f"tell such returns apart. Widen {name}, or set normalize_rewards=bounded. "
                    "In SAC the entropy bonus counts too, and alpha.init=0.01 keeps it small.",
                    stacklevel=1,
                )

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return -(target * outputs.log_softmax(-1)).sum(-1)

    def diagnostics(self, following: Tensor, backup: Backup) -> dict[str, Tensor]:
        atoms = backup(self.support.expand_as(following))
        outside = (atoms < self.support[0]) | (atoms > self.support[-1])
        return {"outside_support": (following.softmax(-1) * outside).sum(-1)}


class QuantileHead(ValueHead):
    """Evenly spaced quantiles, with the quantile Huber loss (Dabney et al. 2018, 1710.10044)."""

    def __init__(self, quantiles: int = 25) -> None:
        super().__init__(quantiles)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return functional.quantile_huber_loss(outputs, target)
