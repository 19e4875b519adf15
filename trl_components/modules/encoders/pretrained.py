"""Image models from timm, as trunks."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Self, TypedDict

import torch
from torch import Tensor, nn

from trl_components.errors import InputError, brief, import_extra

_NEEDED = ("input_size", "fixed_input_size", "mean", "std")


class Blueprint(TypedDict):
    """What builds a trunk's layers without a download."""

    name: str
    architecture: str
    arguments: Mapping[str, object]
    preprocessing: Mapping[str, object]
    fine_tune: bool


class PretrainedTrunk(nn.Module):
    """From RGB images [N, 3, H, W] in [0, 1] to the model's pooled features. Use `load`.

    It standardises colours as the model was trained, and resizes only for a model that takes one
    size alone. It stays in evaluation mode, so its norms keep their statistics.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        """With weights that are still to be loaded."""
        super().__init__()
        timm = _timm()
        self.blueprint, facts = blueprint, dict(blueprint["preprocessing"])
        if not timm.is_model(architecture := blueprint["architecture"]):
            raise InputError(f"This version of timm has no architecture {architecture!r}.")
        with torch.random.fork_rng(devices=[]):
            self.model = timm.create_model(
                architecture,
                pretrained=False,  # Stated, so that a stored policy's arguments cannot name a file.
                checkpoint_path=None,
                pretrained_cfg=facts,
                **{**blueprint["arguments"], "num_classes": 0},
            )
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(facts[name]).view(3, 1, 1), persistent=False)
        found = self.model.pretrained_cfg
        self._size = tuple(found["input_size"][1:]) if found.get("fixed_input_size") else None
        self.requires_grad_(blueprint["fine_tune"]).eval()

    @classmethod
    def load(cls, name: str, *, fine_tune: bool = False) -> Self:
        """`name` is timm's, an id on the Hugging Face Hub, or a folder. By default it is frozen."""
        timm = _timm()
        source = "local-dir:" if os.path.isdir(name) else "hf-hub:" * ("/" in name)  # noqa: PTH112
        try:
            with torch.random.fork_rng(devices=[]):
                model = timm.create_model(source + name, pretrained=True, num_classes=0).eval()
        except Exception as error:  # The Hub's client has many kinds.
            raise InputError(
                f"Cannot load the image model {name!r}: {brief(error, 200)}. Name one of timm's, "
                "such as timm/resnet18.a1_in1k, or a folder with its files."
            ) from error
        facts = model.pretrained_cfg
        if facts["input_size"][0] != 3:
            raise InputError(f"The image model {name!r} does not take RGB images.")
        preprocessing = {key: facts[key] for key in _NEEDED if key in facts}
        trunk = cls(
            Blueprint(
                name=stored_name(name),
                architecture=facts["architecture"],
                arguments=timm.models.get_model_args(model),
                preprocessing=preprocessing,
                fine_tune=fine_tune,
            )
        )
        if not _take_weights(trunk.model, model, facts["input_size"]):
            raise InputError(
                f"timm does not build the image model {name!r} again from its arguments, so a "
                "saved policy would not open. Put it in an Encoder of your own."
            )
        return trunk

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if self._size not in (None, images.shape[-2:]):
            images = nn.functional.interpolate(images, self._size, mode="bilinear")
        return self.model((images - self.mean) / self.std)


def _timm() -> ModuleType:
    try:
        return import_extra("timm", "A pretrained image model", "timm")
    except RuntimeError as error:
        raise InputError(
            f"timm cannot be imported ({error}). Install torch and torchvision from one source, "
            "both for CUDA or both for the CPU."
        ) from error


@torch.no_grad()
def _take_weights(model: nn.Module, source: nn.Module, shape: tuple[int, ...]) -> bool:
    """Returns whether the two then compute the same."""
    try:
        model.load_state_dict(source.state_dict())
    except RuntimeError:
        return False
    image = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    return torch.allclose(model(image), source(image), atol=1e-4)


class EachFrame(nn.Module):
    """Gives each frame of [N, C, H, W] to `trunk` apart, and concatenates the features."""

    def __init__(self, trunk: PretrainedTrunk, colours: int) -> None:
        super().__init__()
        self.trunk, self._colours = trunk, colours

    def forward(self, planes: Tensor) -> Tensor:
        frames = planes.unflatten(1, (-1, self._colours))
        return self.trunk(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).flatten(1)


def stored_name(model: str) -> str:
    """Of a folder only the last part, since a policy is passed on to others."""
    return Path(model).name if Path(model).is_absolute() else str(model)
