"""What auxiliary losses on images share, and how they join a main loss."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components import functional
from trl_components.errors import InputError
from trl_components.modules import Encoder, ImageEncoder
from trl_components.modules.encoders.images import ImageLayout
from trl_components.objectives.augmented import on_changed_images
from trl_components.objectives.base import Reduction, TransitionLoss, WrappingLoss
from trl_components.spaces import Key
from trl_components.training.roles import Roles, roles_of


class Views:
    """Shifted images of a flat batch and their features, each computed once, when first used.

    Images are [N, C, H, W], in their stored dtype.
    """

    def __init__(self, batch: TensorDictBase, loss: "AuxiliaryLoss") -> None:
        self.batch = batch.reshape(-1)
        self._encoder, self._layout, self._shift = loss.encoder, loss.layout, loss.shift

    def shifted(self, source: TensorDictBase) -> Tensor:
        """A new random shift of the images in `source`."""
        planes = self._layout.planes(source[self._encoder.in_keys[0]])
        return functional.random_shift(planes, self._shift)

    def encode(self, planes: Tensor) -> Tensor:
        return self._encoder.encode({self._encoder.in_keys[0]: self._layout.images(planes)})

    @cached_property
    def images(self) -> Tensor:
        return self.shifted(self.batch)

    @cached_property
    def features(self) -> Tensor:
        return self.encode(self.images)

    @cached_property
    def following(self) -> TensorDictBase:
        """What came one step later, even where n-step replay has moved `next`."""
        if "one_step" in self.batch:
            return self.batch["one_step"]
        if "steps_to_next_obs" in self.batch:
            raise InputError("This loss needs one-step pairs. Give the storage one_step=True.")
        return self.batch["next"]

    @cached_property
    def next_features(self) -> Tensor:
        return self.encode(self.shifted(self.following))


class AuxiliaryLoss(TransitionLoss):
    """Base class. Set `name`, implement `per_sample`, and the output is `loss_<name>`.

    Args:
        encoder: an `ImageEncoder`, or any `Encoder` of one image entry.
        image_space: that entry's space, if the encoder has no `image_space`.
        shift: the largest random shift, in pixels.
    """

    name: str

    def __init__(
        self,
        encoder: Encoder,
        *,
        image_space: spaces.Box | None = None,
        shift: int = 4,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        image_space = getattr(encoder, "image_space", None) if image_space is None else image_space
        if image_space is None or len(encoder.in_keys) != 1:
            raise InputError(
                "An auxiliary loss needs an encoder of one image, and its image_space."
            )
        self.encoder, self.shift = encoder, shift
        self.layout = (
            encoder.layout if isinstance(encoder, ImageEncoder) else ImageLayout(image_space)
        )
        self.out_keys = [f"loss_{self.name}"]

    @property
    def in_keys(self) -> list[Key]:
        return list(self.encoder.in_keys)

    def per_sample(self, views: Views) -> Tensor:
        """The loss [N] of each row of `views.batch`."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase, views: Views | None = None) -> TensorDict:
        loss = self.per_sample(views or Views(tensordict, self)).reshape(tensordict.batch_size)
        return self._outputs({self.out_keys[0]: self.reduced(loss, tensordict)}, {}, tensordict)


class CombinedLoss(WrappingLoss):
    """A main loss and weighted auxiliary ones, which share passes through their encoder.

    The outputs are the main loss's, each weighted `loss_<name>`, each unweighted `<name>`, and
    whatever else an auxiliary loss gives. In a `Learner` of your own, each inner loss that has
    targets needs its own updater.

    Args:
        main: any LossModule.
        auxiliary: the weight of each `AuxiliaryLoss`. They are fixed, and zero drops a loss.
        shift_main: also shift the images that the main loss sees, as DrQ does.
        intensity: with `shift_main`, as for `AugmentedLoss`.
    """

    def __init__(
        self,
        main: nn.Module,
        auxiliary: Mapping[AuxiliaryLoss, float],
        *,
        shift_main: bool = False,
        intensity: float = 0.0,
    ) -> None:
        super().__init__(main, *(f"loss_{x.name}" for x, weight in auxiliary.items() if weight))
        if len({loss.name for loss in auxiliary}) < len(auxiliary):
            raise InputError("Each auxiliary loss needs a name of its own.")
        if shift_main and not auxiliary:
            raise InputError("shift_main takes its shift from an auxiliary loss, of any weight.")
        self.auxiliary: Any = nn.ModuleDict({x.name: x for x, w in auxiliary.items() if w != 0})
        self._weights = {loss.name: weight for loss, weight in auxiliary.items()}
        first = next(iter(auxiliary)) if shift_main else None
        self._shift = first and {first.encoder.in_keys[0]: (first.layout, first.shift)}
        self._intensity = intensity

    def roles(self) -> Roles:
        roles = super().roles()
        for name, loss in self.auxiliary.items():
            roles = roles.adding([f"loss_{name}"], loss, targets=roles_of(loss).targets)
        return roles

    @property
    def in_keys(self) -> list[Key]:
        losses = [self.main, *self.auxiliary.values()]
        return list(dict.fromkeys(key for loss in losses for key in loss.in_keys))

    def set_keys(self, **keys: Any) -> None:
        self.main.set_keys(**keys)
        for loss in self.auxiliary.values():
            loss.set_keys(
                **{name: key for name, key in keys.items() if hasattr(loss.tensor_keys, name)}
            )

    def reset_parameters_recursive(self) -> None:
        for loss in (*self.auxiliary.values(), self.main):
            loss.reset_parameters_recursive()
        for loss in self.auxiliary.values():  # A later loss has drawn their encoder again.
            loss.copy_to_targets()

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        outputs = dict(self._main_outputs(tensordict).items())
        shared: dict[tuple[int, int], Views] = {}
        for name, loss in self.auxiliary.items():
            views = shared.setdefault((id(loss.encoder), loss.shift), Views(tensordict, loss))
            outputs.update(loss(tensordict, views).items())
            value = outputs[f"loss_{name}"]
            outputs.update(
                {f"loss_{name}": self._weights[name] * value, name: value.detach().mean()}
            )
        return TensorDict(outputs)

    def _main_outputs(self, batch: TensorDictBase) -> TensorDictBase:
        if not self._shift:
            return self.main(batch)
        return on_changed_images(self.main, batch, self._shift, self._intensity)
