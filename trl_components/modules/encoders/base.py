"""What every encoder is."""

from collections.abc import Sequence
from typing import NamedTuple

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.encoders.reuse import origin, reusable
from trl_components.spaces import Key, Observation
from trl_components.text import Vocabulary


class Encoder(TensorDictModuleBase):
    """Base class. Implement `encode`, and any actor or critic can use the encoder.

    Reads `in_keys`. Writes `features` [..., out_features].

    Text arrives as token ids under `instruction`. An encoder that reads them may set `vocabulary`,
    which collectors then fill, or `text_key`, the observation's entry that holds ids already. It
    sets `ignores_padding` if trailing zeros change nothing, so that replay may leave them out.
    """

    vocabulary: Vocabulary | None = None
    text_key: str | None = None
    ignores_padding = False
    carried: Sequence[Key] = ()
    """The keys of a recurrent encoder's state. `encode` writes each under `next`."""
    is_repeatable = False
    """Set it if a second call with the same inputs and weights would only repeat the first. A loss
    then reuses the features, as it does those of a frozen encoder. It is not inherited."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "encode" in vars(cls):
            cls.encode = reusable(cls.encode)  # type: ignore[method-assign,assignment]
        cls.is_repeatable = vars(cls).get("is_repeatable", False)

    def __init__(self, in_keys: Sequence[Key], out_features: int) -> None:
        super().__init__()
        self.in_keys = list(in_keys)
        self.out_keys = ["features"]
        self.out_features = out_features

    def encode(self, observation: Observation) -> Tensor:
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("features", self.encode(tensordict))

    def sibling(self) -> "Encoder":
        """The encoder for a second network. By default it is this one, which the critics train."""
        return self


def encoders_in(network: nn.Module) -> list[Encoder]:
    return [module for module in network.modules() if isinstance(module, Encoder)]


def is_frozen(encoder: Encoder) -> bool:
    """Whether it has weights, and none of them is trained."""
    weights = [origin(parameter).requires_grad for parameter in encoder.parameters()]
    return bool(weights) and not any(weights)


class TextUse(NamedTuple):
    key: str | None
    vocabulary: Vocabulary | None
    ignores_padding: bool


def text_use(policy: nn.Module | None) -> TextUse:
    """What a policy and its encoders declare about text."""
    if policy is None:
        return TextUse(None, None, False)
    encoders = encoders_in(policy)
    # A policy that is not built on an `Encoder` may have the same attributes itself.
    keys, vocabularies = (
        {getattr(part, name, None) for part in (policy, *encoders)} - {None}
        for name in ("text_key", "vocabulary")
    )
    if len(keys) > 1 or len(vocabularies) > 1:
        raise InputError("The encoders of one policy must share their vocabulary and text_key.")
    ignores_padding = bool(encoders) and encoders[0].ignores_padding
    return TextUse(next(iter(keys), None), next(iter(vocabularies), None), ignores_padding)


def share_text(policy: nn.Module, key: str | None, vocabulary: Vocabulary) -> None:
    """Let a policy that declares nothing about text keep what its collector uses.

    Whatever scores or saves the policy then has the ids of training.
    """
    declared = text_use(policy)
    if declared.vocabulary is None:
        policy.vocabulary = vocabulary  # type: ignore[assignment]
    if declared.key is None and key is not None:
        policy.text_key = key  # type: ignore[assignment]
