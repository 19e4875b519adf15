"""Value heads: what a critic's outputs mean, and how they learn."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torchrl.objectives.utils import distance_loss

from trl_components import functional
from trl_components.errors import InputError, check_choice
from trl_components.functional.gumbel import with_gumbel_noise

Backup = Callable[[Tensor], Tensor]
"""Maps returns [..., M] from the next state to returns from this one: r + d z."""

LossFunction = Literal["l2", "l1", "smooth_l1"]

End = float | Literal["auto"]
"""An end of a categorical support: fixed, or moving out as the returns need."""

_UNKNOWN, _USUAL, _TOLERATED_BIAS = 1e-12, 5.0, 0.01
# An untrained critic has one atom's share at each end, which is no reason to warn.
_NOTABLE_SHARE = 0.05
# These two are shares of the support's width.
_NOTABLE_DISTANCE, _ROUNDING = 0.1, 1e-6
# An atom's error counts more once it is this many times as far from zero as a usual return.
_FAR = 20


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

    def mix(self, outputs: Tensor, chances: Tensor) -> Tensor:
        """The outputs [..., M] for a random option, from each option's [..., options, M].

        They are those of one option that is drawn by `chances`, unless a head can be exact.
        """
        drawn = with_gumbel_noise(chances.log()).argmax(-1)[..., None, None]
        return outputs.gather(-2, drawn.expand(*drawn.shape[:-1], outputs.shape[-1])).squeeze(-2)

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

    def mix(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return (outputs * chances.unsqueeze(-1)).sum(-2)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return distance_loss(outputs, target.expand_as(outputs), self.loss_function).squeeze(-1)


class CategoricalHead(ValueHead):
    """Logits over a set of returns (Bellemare et al. 2017, arXiv:1707.06887).

    The loss is the cross-entropy to the next distribution, moved by the backup and projected.
    `outside_support` is the share of the targets' mass that the support cut off.

    An end that is "auto" lies at `reach`, or at minus that. Each call of `target` moves it out as
    far as those targets need. An end that is a number stays there.

    Args:
        v_min, v_max: one that is left out is "auto", and starts at 5 from zero.
        reach: where it starts, if the size of the returns is roughly known. If both ends are
            given, the default is tiny, and not zero, so that actions can be ranked before the
            first reward.
        fine: with both ends "auto", this many of the atoms on each side of zero lie at a half, a
            quarter and so on of the others' spacing. They show small returns beside huge ones.
    """

    reach: Tensor
    _still: Tensor
    _moving: Tensor
    _start: Tensor
    _cuts: Tensor
    _extremes: Tensor
    _advised: Tensor
    _is_sized: Tensor

    def __init__(
        self,
        atoms: int = 101,
        v_min: End | None = None,
        v_max: End | None = None,
        *,
        reach: float | None = None,
        fine: int = 0,
    ) -> None:
        has_default = None in (v_min, v_max)
        if reach is None:
            reach = _USUAL if has_default else _UNKNOWN
        v_min, v_max = "auto" if v_min is None else v_min, "auto" if v_max is None else v_max
        low, high = (0.0 if end == "auto" else float(end) for end in (v_min, v_max))
        grows = "auto" in (v_min, v_max)
        if atoms < 2 or reach <= 0 or (low >= high and not grows):
            raise InputError("A support needs two atoms or more, v_min < v_max and reach > 0.")
        if fine and not (v_min == v_max and 0 < fine < atoms // 2):
            raise InputError("fine needs both ends to be auto, and is less than half of the atoms.")
        super().__init__(atoms)
        self.v_min, self.v_max, self.fine, self._grows = v_min, v_max, fine, grows
        reach = max(float(reach), 2 * low, -2 * high)  # Beyond an end that is fixed.
        self.register_buffer("reach", torch.tensor(reach), persistent=grows)
        ends = -reach * (v_min == "auto"), reach * (v_max == "auto")
        for name, value in {
            "_still": torch.linspace(low, high, atoms),
            "_moving": _spread(*ends, atoms, fine),
            "_start": torch.tensor(reach),
            # Since the last advice: the summed shares cut below and above, and their number.
            "_cuts": torch.zeros(3),
            # How far an expected target has been below and above, as a share of the width.
            "_extremes": torch.zeros(2),
            "_advised": torch.zeros(2, dtype=torch.bool),
            "_is_sized": torch.tensor(reach > _UNKNOWN or not grows),
        }.items():
            self.register_buffer(name, value, persistent=False)
        self._has_default = has_default

    def optional_state(self) -> dict[str, Tensor]:
        """Before format 3, an end that was left out stayed at its start, and was not stored."""
        return {"reach": self._start} if self._has_default else {}

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
        absent = {prefix + name: value for name, value in self.optional_state().items()}
        super()._load_from_state_dict(absent | state, prefix, *rest)

    @property
    def support(self) -> Tensor:
        """The returns [size] that the outputs stand for."""
        if not self._grows:
            return self._still
        # Until it grows, it is a fixed support with those ends, bit for bit.
        return self._still.addcmul(self._moving, self.reach / self._start)

    def value(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def mix(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return (outputs.log_softmax(-1) + chances.log().unsqueeze(-1)).logsumexp(-2)

    def target(self, following: Tensor, backup: Backup) -> Tensor:
        atoms, masses = backup(self.support.expand_as(following)), following.softmax(-1)
        rows = [x.detach().reshape(-1, self.size) for x in (atoms, masses)]
        if self._grows:
            self._widen(*rows)
        if (self.v_min, self.v_max) != ("auto", "auto"):
            self._note_cuts(*rows)
        return functional.project_categorical(atoms, masses, self.support, even=not self.fine)

    def _widen(self, atoms: Tensor, masses: Tensor) -> None:
        """Hold every expected target, and move out by the mean amount that is cut off the rest.

        An untrained critic has mass at both ends, and widening until none is cut would end at the
        largest reward over 1 - gamma, which is far too coarse. So some cutting is tolerated: as
        much as, summed over the horizon, shifts a value by `_TOLERATED_BIAS` of the reach.
        """
        support = self.support
        discount = ((atoms[:, -1] - atoms[:, 0]) / (support[-1] - support[0])).mean().clamp(0, 1)
        cut = (self._outward(atoms) - self.reach).relu().mul(masses).sum(-1).mean()
        excess = (cut - _TOLERATED_BIAS * (1 - discount) * self.reach).relu()
        farthest = self._outward((atoms * masses).sum(-1)).max()
        self.reach.copy_(farthest.maximum(self.reach + excess))
        self._is_sized.fill_(True)

    def _outward(self, returns: Tensor) -> Tensor:
        """How far `returns` lie towards an end that moves."""
        directions = self._moving.sign()
        return (returns * directions[0]).maximum(returns * directions[-1])

    def _note_cuts(self, atoms: Tensor, masses: Tensor) -> None:
        shares = ((self._beyond(atoms) > _ROUNDING) * masses).sum(-1).mean(-1)
        self._cuts.add_(nn.functional.pad(shares, (0, 1), value=1.0))
        farthest = self._beyond((atoms * masses).sum(-1)).amax(-1)
        self._extremes.copy_(self._extremes.maximum(farthest))

    def _beyond(self, returns: Tensor) -> Tensor:
        """How far [2, ...] `returns` lie below and above the support, as a share of its width."""
        support = self.support
        low, high = support[0], support[-1]
        return torch.stack([low - returns, returns - high]) / (high - low)

    def extra_repr(self) -> str:
        v_min, v_max = (x if x == "auto" else f"{x:g}" for x in (self.v_min, self.v_max))
        fine = f", fine={self.fine}" if self.fine else ""
        return f"size={self.size}, v_min={v_min}, v_max={v_max}{fine}"

    def advise(self) -> None:
        """A fixed end may cut much of the targets' mass, or a rare return by a long way."""
        if not self._is_sized and self.reach == self._start:
            raise InputError(
                "The support grows in head.target, which this loss never calls. Call it, or give "
                "v_min and v_max numbers."
            )
        *sums, count = self._cuts.tolist()
        self._cuts.zero_()
        for side, (name, end) in enumerate({"v_min": self.v_min, "v_max": self.v_max}.items()):
            share = sums[side] / max(count, 1)
            is_cut = share > _NOTABLE_SHARE or self._extremes[side] > _NOTABLE_DISTANCE
            if is_cut and end != "auto" and not self._advised[side]:
                self._advised[side] = True
                warnings.warn(
                    f"{name}={end:g} cuts off {100 * share:.3g}% of the targets' probability, and "
                    f"the critic cannot tell such returns apart. Widen {name}, or set it to auto.",
                    stacklevel=1,
                )

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        log_masses = outputs.log_softmax(-1)
        loss = -(target * log_masses).sum(-1)
        if not self.fine:
            return loss
        masses = log_masses.detach().exp()
        pull = (self._weights(masses) - 1) * (masses - target)
        return loss + (pull * (log_masses - log_masses.detach())).sum(-1)  # It adds only gradient.

    def _weights(self, masses: Tensor) -> Tensor:
        """How much each atom's error counts. It is 1, but for those far beyond the usual return.

        One huge penalty makes the support so wide that a stray mass of 1e-5 outweighs all other
        rewards, and cross-entropy has no gradient left to remove it. The gradient here is that of
        sum_i w_i (p_i - m_i log p_i), which is still least at p = m, whatever the weights.
        """
        sizes = self.support.abs()
        usual = (masses * sizes).sum(-1, keepdim=True).maximum(sizes[self.size // 2 + 1])
        return (sizes / (_FAR * usual)).clamp(min=1)

    def diagnostics(self, following: Tensor, backup: Backup) -> dict[str, Tensor]:
        outside = self._beyond(backup(self.support.expand_as(following))).amax(0) > _ROUNDING
        return {"outside_support": (following.softmax(-1) * outside).sum(-1)}


def _spread(low: float, high: float, atoms: int, fine: int) -> Tensor:
    even = torch.linspace(low, high, atoms - 2 * fine)
    halved = even[(len(even) + 1) // 2] / 2 ** torch.arange(1, fine + 1)
    return torch.cat([even, halved, -halved]).sort().values


class QuantileHead(ValueHead):
    """Evenly spaced quantiles, with the quantile Huber loss (Dabney et al. 2018, 1710.10044)."""

    def __init__(self, quantiles: int = 25) -> None:
        super().__init__(quantiles)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return functional.quantile_huber_loss(outputs, target)
