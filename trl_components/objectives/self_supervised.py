"""Five auxiliary losses (Li, Shang, Das and Ryoo 2022, arXiv:2206.05266).

z stands for the encoder's features of a randomly shifted image. Each loss trains the encoder and
a head of its own, and takes the keyword arguments of `AuxiliaryLoss`.
"""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components.actions.choices import action_code
from trl_components.errors import InputError
from trl_components.functional.augment import rotate_images
from trl_components.modules import Encoder
from trl_components.modules.backbones import mlp
from trl_components.objectives.auxiliary import AuxiliaryLoss, Views
from trl_components.objectives.base import masked_mean
from trl_components.spaces import MASK, Key, Space
from trl_components.training import Roles

_WIDTH, _CODE = 256, 64


class _PairLoss(AuxiliaryLoss):
    """Reads the one-step transition: `one_step` if the batch has it, or else `next`."""

    @property
    def in_keys(self) -> list[Key]:
        return self.transition_keys(self.encoder.in_keys)


class FutureLoss(_PairLoss):
    """The mean squared error from (z, action) to the next z, which is detached.

    It grows with the scale of z. So does the output `future_variance`, which is the error of
    guessing the batch's mean next z. Their quotient is the share that the head does not explain.
    """

    name = "future"

    def __init__(self, encoder: Encoder, action_space: Space, **options: Any) -> None:
        super().__init__(encoder, **options)
        self.actions = action_code(action_space)
        self.head = mlp([encoder.out_features + self.actions.size, _WIDTH, encoder.out_features])

    def per_sample(self, views: Views) -> Tensor:
        action = views.batch[self.tensor_keys.action].reshape(-1, *self.actions.shape)
        action = self.actions.encode(action)
        prediction = self.head(torch.cat([views.features, action], -1))
        return (prediction - views.next_features.detach()).square().mean(-1)

    def forward(self, tensordict: TensorDictBase, views: Views | None = None) -> TensorDict:
        views = views or Views(tensordict, self)
        outputs, target = super().forward(tensordict, views), views.next_features.detach()
        counts = views.batch.get(MASK, torch.ones_like(target[:, 0], dtype=torch.bool))
        mean = target.masked_fill(~counts[:, None], 0).sum(0) / counts.sum().clamp(min=1)
        outputs["future_variance"] = masked_mean((target - mean).square().mean(-1), counts)
        return outputs


class RewardLoss(_PairLoss):
    """The squared error from (z, next z) to the step's reward."""

    name = "reward"

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        super().__init__(encoder, **options)
        self.head = mlp([2 * encoder.out_features, _WIDTH, 1])

    def per_sample(self, views: Views) -> Tensor:
        prediction = self.head(torch.cat([views.features, views.next_features], -1))
        return (prediction.squeeze(-1) - views.following[self.tensor_keys.reward].reshape(-1)) ** 2


class BYOLLoss(AuxiliaryLoss):
    """2 - 2 cos between a prediction from one view and a slow copy's projection of another.

    It is summed over both directions. The copy moves by 0.001 at each update, as it does under
    `SoftUpdate(loss, eps=0.999)`.
    """

    name = "byol"

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        super().__init__(encoder, **options)
        projector = _normalized_mlp(encoder.out_features)
        self.online = nn.ModuleDict({"encoder": encoder, "projector": projector})
        self.predictor = _normalized_mlp(_CODE)
        self.add_target("online")

    def roles(self) -> Roles:
        return Roles(self, targets=[target._replace(tau=0.001) for target in Roles(self).targets])

    def per_sample(self, views: Views) -> Tensor:
        project, other = self.online["projector"], views.shifted(views.batch)
        predicted = self.predictor(project(torch.stack([views.features, views.encode(other)])))
        with torch.no_grad(), self.using_target("online"):
            target = project(torch.stack([views.encode(other), views.encode(views.images)]))
        return (2 - 2 * nn.functional.cosine_similarity(predicted, target, dim=-1)).sum(0)


def _normalized_mlp(size: int) -> nn.Module:
    layers = nn.Linear(size, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _CODE)
    return nn.Sequential(*layers)


class AutoencoderLoss(AuxiliaryLoss):
    """The mean squared error of the image in [0, 1] rebuilt from a code h, + 1e-6 |h|^2 / 2."""

    name = "autoencoder"

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        super().__init__(encoder, **options)
        # Sized from the image alone, so that it fits any trunk.
        coarse = (32, math.ceil(self.layout.height / 8), math.ceil(self.layout.width / 8))
        self.code = nn.Linear(encoder.out_features, _CODE)
        self.decoder = nn.Sequential(
            nn.Linear(_CODE, math.prod(coarse)),
            nn.ReLU(),
            nn.Unflatten(-1, coarse),
            nn.ConvTranspose2d(32, 16, 2, 2),
            nn.ReLU(),
            nn.ConvTranspose2d(16, self.layout.channels, 4, 4),
        )

    def per_sample(self, views: Views) -> Tensor:
        code, layout = self.code(views.features), self.layout
        rebuilt = self.decoder(code)[..., : layout.height, : layout.width]
        error = (rebuilt - views.images / layout.brightest).square().mean((1, 2, 3))
        return error + 1e-6 * 0.5 * code.square().sum(-1)


class RotationLoss(AuxiliaryLoss):
    """The cross-entropy of telling by how many quarter turns a square image was rotated."""

    name = "rotation"

    def __init__(self, encoder: Encoder, **options: Any) -> None:
        super().__init__(encoder, **options)
        if self.layout.height != self.layout.width:
            raise InputError(f"The rotation loss needs square images, not {self.layout.shape}.")
        self.head = mlp([encoder.out_features, _WIDTH, 4])

    def per_sample(self, views: Views) -> Tensor:
        turns = torch.randint(4, (len(views.images),), device=views.images.device)
        logits = self.head(views.encode(rotate_images(views.images, turns)))
        return nn.functional.cross_entropy(logits, turns, reduction="none")
