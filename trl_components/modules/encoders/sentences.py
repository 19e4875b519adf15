"""Instructions as the embeddings of a pretrained sentence model."""

import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trl_components.errors import InputError, brief, import_extra
from trl_components.modules.encoders.pretrained import stored_name
from trl_components.text import Vocabulary

_PURPOSE = "A pretrained sentence model"
Embed = Callable[[str], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SentenceModel:
    """All of a frozen transformer, as plain data, so that a file can hold it."""

    name: str
    config: str
    tokenizer: str
    weights: Mapping[str, Tensor]
    most_tokens: int

    @classmethod
    def load(cls, name: str) -> Self:
        """`name` is an id on the Hugging Face Hub, or a folder."""
        transformers = import_extra("transformers", _PURPOSE, "sentences")
        try:
            with torch.random.fork_rng(devices=[]):
                options = {"trust_remote_code": False}
                network = transformers.AutoModel.from_pretrained(name, **options).float()
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            model = cls(
                stored_name(name),
                json.dumps({**network.config.to_dict(), "_name_or_path": ""}),
                tokenizer.backend_tokenizer.to_str(),
                network.state_dict(),
                min(tokenizer.model_max_length, network.config.max_position_embeddings),
            )
            model.embed("a")
        except Exception as error:  # The Hub's client has many kinds.
            raise InputError(
                f"Cannot load the sentence model {name!r}: {brief(error, 200)}. Name one such as "
                "sentence-transformers/all-MiniLM-L6-v2, or a folder with its files."
            ) from error
        return model

    def embed(self, text: str) -> np.ndarray:
        """The mean of the tokens' last states, scaled to a length of 1."""
        if self not in _EMBED:
            _EMBED[self] = functools.lru_cache(10_000)(_built(self))
        return _EMBED[self](text)

    def __deepcopy__(self, memo: object) -> Self:
        return self


# Not an attribute, since a compiled update watches all that a network's attributes reach.
_EMBED = weakref.WeakKeyDictionary[SentenceModel, Embed]()


def _built(model: SentenceModel) -> Embed:
    transformers = import_extra("transformers", _PURPOSE, "sentences")
    tokenizer = import_extra("tokenizers", _PURPOSE, "sentences").Tokenizer.from_str(
        model.tokenizer
    )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    config, most = transformers.AutoConfig.for_model(**json.loads(model.config)), model.most_tokens
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        network = transformers.AutoModel.from_config(config, trust_remote_code=False)
        network.eval().load_state_dict(model.weights, assign=True)

    @torch.no_grad()
    def embed(text: str) -> np.ndarray:
        if len(ids := tokenizer.encode(text).ids) > most:
            raise InputError(
                f"The instruction {brief(text)} has {len(ids):,} tokens, and the sentence model "
                f"takes {most:,}."
            )
        mean = network(torch.tensor([ids])).last_hidden_state[0].mean(0)
        return (mean / mean.norm()).numpy()

    return embed


class SentenceVocabulary(Vocabulary):
    """Maps text to a `SentenceModel`'s embedding, so it also takes words that it has never met.

    The model runs once for each distinct sentence, on the CPU. An empty one gives zeros.
    """

    def __init__(self, model: SentenceModel) -> None:
        super().__init__()
        self.model, self.width = model, json.loads(model.config)["hidden_size"]
        self._known: dict[str, np.ndarray] = {}

    def add(self, texts: Iterable[str]) -> None:
        """Keep these, so that `decode` finds them."""
        self._known |= {text: self.encode(text) for text in dict.fromkeys(texts)}

    def encode(self, text: str) -> np.ndarray:
        if not isinstance(text, str):
            raise InputError(f"An instruction must be a string here, not {text!r}.")
        if not text.strip():
            return np.zeros(self.width, np.float32)
        return self._known[text] if text in self._known else self.model.embed(text)

    def decode(self, ids: Iterable[float]) -> str:
        embedding = np.fromiter(ids, np.float32)
        return next((text for text, x in self._known.items() if (x == embedding).all()), "?")

    def scratch(self) -> Self:
        return type(self)(self.model)

    def state_dict(self) -> dict[str, Any]:
        embeddings = np.array(list(self._known.values()), np.float32).reshape(-1, self.width)
        known = {"sentences": list(self._known), "embeddings": torch.from_numpy(embeddings)}
        return {"model": dict(vars(self.model)), **known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._known = dict(zip(state["sentences"], state["embeddings"].numpy().copy(), strict=True))

    def go_on_from(self, state: dict[str, Any]) -> None:
        theirs, ours = state.get("model", {}).get("weights", {}), self.model.weights
        if theirs.keys() != ours.keys() or not all(torch.equal(theirs[x], ours[x]) for x in ours):
            raise InputError("The run to start from read instructions without this text.model.")


def vocabulary_from(state: dict[str, Any]) -> Vocabulary:
    """The one that gave this `state_dict()`."""
    if (model := state.get("model")) is None:
        vocabulary = Vocabulary()
    else:
        vocabulary = SentenceVocabulary(SentenceModel(**model))
    vocabulary.load_state_dict(state)
    return vocabulary
