"""The encoder that an observation space implies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.images import (
    SMALL_IMAGE,
    Channels,
    ImageEncoder,
    ImageLayout,
)
from trl_components.modules.encoders.instructions import EmbeddingReader, InstructionEncoder
from trl_components.modules.encoders.normalizer import ObservationNormalizer
from trl_components.modules.encoders.pretrained import PretrainedTrunk
from trl_components.modules.encoders.sentences import SentenceVocabulary, vocabulary_from
from trl_components.spaces import Entry, Key, Observation, Space, as_space, observation_entries
from trl_components.text import Vocabulary


class ObservationEncoder(Encoder):
    """Encodes each entry of a Gymnasium space by its kind, and concatenates the results.

    Vectors are flattened, `Discrete` entries become one-hot, images go through an
    `ImageEncoder`, and an instruction goes through an embedding and a GRU.

    Args:
        normalizer: applied to the vectors.
        trunk: as for `ImageEncoder`. "auto" also takes a small image beside a
            text mission for MiniGrid's symbols.
        vocabulary: for text. By default a new one. With a `SentenceVocabulary`, a linear layer
            takes the place of the GRU.
        text_key: an entry that holds token ids, with 0 for padding.
        images: the keys of further entries to read as images. A uint8 or boolean `Box` with three
            axes or more always is one.
        channels: as for `ImageEncoder`.
        neck: follow each trunk by a linear layer of this width, LayerNorm and tanh.
    """

    ignores_padding = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "encode" in vars(cls) and "ignores_padding" not in vars(cls):
            cls.ignores_padding = False  # It may read the ids in its own way.

    def __init__(
        self,
        observation_space: Space,
        *,
        normalizer: ObservationNormalizer | None = None,
        trunk: str | PretrainedTrunk = "auto",
        vocabulary: Vocabulary | None = None,
        text_key: str | None = None,
        images: Sequence[Key] = (),
        channels: Channels = "auto",
        neck: int | None = None,
    ) -> None:
        observation_space = as_space(observation_space)
        entries = observation_entries(observation_space, text_key)
        super().__init__([entry.key for entry in entries], 0)
        self.observation_space, self.entries, self.text_key = observation_space, entries, text_key
        self.normalizer, self._images = normalizer, list(images)
        # In a dict, so that a pretrained trunk is a child of its `ImageEncoder` alone.
        self._reading: dict[str, Any] = {"trunk": trunk, "channels": channels}
        if unknown := [key for key in images if key not in self.in_keys]:
            raise InputError(
                f"There is no entry {unknown[0]!r} to read as an image: {self.in_keys}."
            )
        has_text = any(entry.kind == "text" for entry in entries)
        self.vocabulary = (vocabulary or Vocabulary()) if has_text else None
        parts = [self._part(entry) for entry in entries]
        self.parts: Any = nn.ModuleList(parts)
        widths, self.necks = [part.out_features for part in parts], nn.ModuleDict()
        for place, part in enumerate(parts):
            if neck is not None and isinstance(part, ImageEncoder):
                layers = nn.Linear(part.out_features, neck), nn.LayerNorm(neck), nn.Tanh()
                self.necks[str(place)], widths[place] = nn.Sequential(*layers), neck
        self.out_features, self._neck = sum(widths), neck if self.necks else None
        if isinstance(self.vocabulary, SentenceVocabulary):
            self.ignores_padding = False

    def _part(self, entry: Entry) -> Any:
        if entry.kind == "vector" and entry.key not in self._images:
            return _Flatten(entry.space.shape)
        if entry.kind == "category":
            return OneHot(entry.space)
        if entry.kind == "text" and isinstance(self.vocabulary, SentenceVocabulary):
            return EmbeddingReader(self.vocabulary.width)
        if entry.kind == "text" and self.vocabulary is not None:
            return InstructionEncoder(self.vocabulary.size)
        if entry.kind == "tokens":
            return InstructionEncoder(token_count(entry))
        trunk, channels = self._reading["trunk"], self._reading["channels"]
        layout = ImageLayout(entry.space, channels) if entry.kind == "image" else None
        if layout and trunk == "auto" and min(layout.height, layout.width) < 3:
            return _Flatten(entry.space.shape, 1 / layout.brightest)  # No kernel fits.
        small = layout is not None and layout.height < SMALL_IMAGE
        is_minigrid = small and any(other.path == ("mission",) for other in self.entries)
        trunk = "symbols" if trunk == "auto" and is_minigrid else trunk
        return ImageEncoder(entry.space, trunk=trunk, key=entry.key, channels=channels)

    @property
    def images(self) -> list[ImageEncoder]:
        return [part for part in self.parts if isinstance(part, ImageEncoder)]

    def sibling(self) -> "ObservationEncoder":
        """An encoder for a second network. It shares the trunks, the normaliser and the words."""
        other = ObservationEncoder(
            self.observation_space,
            normalizer=self.normalizer,
            vocabulary=self.vocabulary,
            text_key=self.text_key,
            images=self._images,
            neck=self._neck,
            **self._reading,
        )
        for position, part in enumerate(self.parts):
            if isinstance(part, ImageEncoder):
                other.parts[position] = part
        return other

    def encode(self, observation: Observation) -> Tensor:
        features = []
        for place, (entry, part) in enumerate(zip(self.entries, self.parts, strict=True)):
            if isinstance(part, ImageEncoder):
                seen = part.encode(observation)
                features.append(seen if self._neck is None else self.necks[str(place)](seen))
            elif entry.kind == "vector" and self.normalizer is not None:
                features.append(part(self.normalizer(entry.key, observation[entry.key])))
            else:
                features.append(part(observation[entry.key]))
        return features[0] if len(features) == 1 else torch.cat(features, -1)

    def describe(self) -> dict[str, Any]:
        """The options as plain data, for saved policies."""
        trunk, trunks = self._reading["trunk"], {image.trunk for image in self.images}
        if isinstance(trunk, PretrainedTrunk):
            trunk = trunk.blueprint
        elif len(trunks) == 1:
            trunk = trunks.pop()
        return {
            "normalizer_clip": None if self.normalizer is None else self.normalizer.clip,
            "trunk": trunk,
            "vocabulary": self.vocabulary and self.vocabulary.state_dict(),
            "text_key": self.text_key,
            "images": self._images,
            "channels": self._reading["channels"],
            "neck": self._neck,
        }

    def explain(self) -> list[str]:
        """How each entry is read, in words."""
        lines = []
        for entry, part in zip(self.entries, self.parts, strict=True):
            how = {"category": "one-hot", "vector": "a vector"}.get(entry.kind, "words, by a GRU")
            if isinstance(part, ImageEncoder):
                size, channels = f"{part.layout.height} x {part.layout.width}", part.layout.channels
                how = f"an image of {size} with {channels} channels, by the {part.trunk} trunk"
            elif isinstance(part, EmbeddingReader):
                how = "a sentence, by a pretrained model"
            elif isinstance(part, _Flatten) and len(entry.space.shape) > 1:
                how = f"{part.out_features:,} flat numbers, not as an image"
            shape = f" {list(entry.space.shape)}" if entry.space.shape else ""
            lines.append(f"{entry.name}{shape} is read as {how}.")
        return lines

    @classmethod
    def from_description(cls, space: spaces.Space, options: dict[str, Any]) -> "ObservationEncoder":
        clip, trunk, words = (options[x] for x in ("normalizer_clip", "trunk", "vocabulary"))
        normalizer = None
        if clip is not None:
            normalizer = ObservationNormalizer(space, clip=clip, text_key=options["text_key"])
        return cls(
            space,
            normalizer=normalizer,
            trunk=trunk if isinstance(trunk, str) else PretrainedTrunk(trunk),
            vocabulary=words and vocabulary_from(words),
            text_key=options["text_key"],
            images=options.get("images", ()),
            channels=options["channels"],
            neck=options.get("neck"),
        )


def token_count(entry: Entry) -> int:
    space = entry.space
    largest = space.nvec.max() - 1 if hasattr(space, "nvec") else getattr(space, "high", [math.inf])
    if len(space.shape) != 1 or np.max(largest) >= 1_000_000:
        raise InputError(
            f"Token ids need a one-dimensional space whose upper bound is the largest id, below "
            f"a million. {entry.name!r} is {space}. If it holds no ids, give it another name."
        )
    return int(np.max(largest)) + 1


class _Flatten(nn.Module):
    def __init__(self, shape: tuple[int, ...], factor: float = 1.0) -> None:
        super().__init__()
        self.ndim, self.out_features, self._factor = len(shape), math.prod(shape), factor

    def forward(self, x: Tensor) -> Tensor:
        if self.ndim != 1:
            x = x.reshape(*x.shape[: x.ndim - self.ndim], self.out_features)
        return x.float() if self._factor == 1 else x * self._factor


class OneHot(nn.Module):
    values: Tensor

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.out_features = int(space.n)
        values = int(space.start) + torch.arange(self.out_features)
        self.register_buffer("values", values, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-1) == self.values).float()


def as_encoder(source: Encoder | Space) -> Encoder:
    return source if isinstance(source, Encoder) else ObservationEncoder(source)
