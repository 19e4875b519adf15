"""TD7's learned embeddings (Fujimoto et al. 2023, arXiv:2306.02451), as a backbone."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules import PlainBackbone


@dataclass(frozen=True)
class EmbeddingBackbone:
    """An MLP over [A(linear(x)), y, z], where A(x) = x / mean|x|. `TD7Loss` trains y and z.

    The module holds a frozen `embedding`: z = A(f(s)), and for a critic y = g(z, a). f and g have
    the layers of `hidden`, with ELU. Their outputs are as wide as the first of those.

    Args:
        actions: for critics, the size of an action, which their input ends in. 0 for an actor.
    """

    hidden: Sequence[int] = (256, 256)
    _: KW_ONLY
    activation: str = "relu"
    actions: int = 0

    def __call__(self, in_features: int, out_features: int) -> nn.Module:
        return self._build(None, in_features, out_features)

    def stacked(self, members: int, in_features: int, out_features: int) -> nn.Module:
        if not self.actions:
            raise InputError(
                "For critics, give EmbeddingBackbone the size of an action: actions=N."
            )
        return self._build(members, in_features, out_features)

    def _build(self, members: int | None, first: int, last: int) -> nn.Module:
        if not self.hidden:
            raise InputError("EmbeddingBackbone needs at least one hidden layer.")

        def layers(backbone: PlainBackbone, *sizes: int) -> nn.Module:
            return backbone(*sizes) if members is None else backbone.stacked(members, *sizes)

        width, rest = self.hidden[0], PlainBackbone(self.hidden, activation=self.activation)
        return _Embedded(
            Embedding(first - self.actions, self.actions, self.hidden).requires_grad_(False),
            layers(PlainBackbone([]), first, width),
            layers(rest, (3 if self.actions else 2) * width, last),
        )


class Embedding(nn.Module):
    def __init__(self, states: int, actions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        layers, width = PlainBackbone(hidden, activation="elu"), hidden[0]
        self.states = states
        self.f = layers(states, width)
        self.g = layers(width + actions, width) if actions else nn.Identity()

    def of_state(self, state: Tensor) -> Tensor:
        return _by_mean_size(self.f(state))

    def of_action(self, z: Tensor, action: Tensor) -> Tensor:
        return self.g(torch.cat([z, action], -1))


class _Embedded(nn.Module):
    def __init__(self, embedding: Embedding, first: nn.Module, rest: nn.Module) -> None:
        super().__init__()
        self.embedding, self.first, self.rest = embedding, first, rest

    def forward(self, x: Tensor) -> Tensor:
        rows, states = x if x.ndim == 2 else x[0], self.embedding.states  # Members share inputs.
        embedded = [self.embedding.of_state(rows[:, :states].detach())]
        if rows.shape[1] > states:
            embedded.insert(0, self.embedding.of_action(embedded[0], rows[:, states:]))
        own = _by_mean_size(self.first(x))
        return self.rest(torch.cat([own, *(each.expand_as(own) for each in embedded)], -1))


def _by_mean_size(x: Tensor) -> Tensor:
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)
