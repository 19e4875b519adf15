"""The observation encoder, from settings."""

from typing import Any

from trl_components import distributed
from trl_components.assembly.settings import Settings
from trl_components.errors import InputError
from trl_components.modules import ObservationEncoder, ObservationNormalizer
from trl_components.spaces import observation_entries
from trl_components.text import Vocabulary


def build_encoder(cfg: Settings, observation_space: Any) -> ObservationEncoder:
    vocabulary = Vocabulary(max_length=cfg.text.max_length, max_words=cfg.text.max_words)
    vocabulary.agree = lambda words: set().union(*distributed.gather(words))
    normalizer = None
    if cfg.normalize:
        normalizer = ObservationNormalizer(
            observation_space, text_key=text_key(cfg, observation_space)
        )
    return ObservationEncoder(
        observation_space,
        normalizer=normalizer,
        trunk=cfg.trunk,
        vocabulary=vocabulary,
        text_key=text_key(cfg, observation_space),
    )


def text_key(cfg: Settings, observation_space: Any) -> str | None:
    """The entry that holds the instruction, or None if the default one is absent."""
    paths = [entry.path for entry in observation_entries(observation_space)]
    if (cfg.text.key,) in paths:
        return cfg.text.key
    if cfg.text.key != "instruction":
        names = [".".join(path) for path in paths if path]
        raise InputError(f"text.key={cfg.text.key}, but the observation's entries are {names}.")
    return None
