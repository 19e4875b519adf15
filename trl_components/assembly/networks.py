"""The three slots of a network, from settings."""

from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box, Space

from trl_components import modules
from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import env_spaces
from trl_components.assembly.init_from import init_from
from trl_components.assembly.inputs import Network, inputs_of
from trl_components.errors import InputError
from trl_components.modules.backbones import LayeredBackbone
from trl_components.modules.encoders.base import is_frozen
from trl_components.modules.encoders.images import SMALL_IMAGE
from trl_components.modules.encoders.pretrained import Blueprint
from trl_components.modules.encoders.sentences import SentenceModel, SentenceVocabulary
from trl_components.modules.packnet import weights_of
from trl_components.process import distributed
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import read_policy
from trl_components.runs.policies.saving import Tree
from trl_components.settings import ActorCriticSettings, RainbowSettings, Settings
from trl_components.settings.usage import unnoted
from trl_components.spaces import INSTRUCTION, Entry, Key, as_space, observation_entries, part_of
from trl_components.text import Vocabulary

_NECK = 50
RETURN_LIMIT = 5.0
"""What `normalize_rewards=bounded` keeps returns within, unless the support has a fixed end."""


def build_encoder(cfg: Settings, observation_space: Space) -> modules.Encoder:
    """An `ObservationEncoder`, which with `memory.cell` is inside a `MemoryEncoder`.

    It is the actor's, and reads `actor.inputs`.
    """
    entries = observation_entries(observation_space, text_key(cfg, observation_space))
    if cfg.text.model is not None and not any(entry.kind == "text" for entry in entries):
        raise InputError("text.model needs an instruction as a string, and none is observed.")
    has_image = _further_images(cfg, entries) or any(entry.kind == "image" for entry in entries)
    if cfg.images.model is not None and not has_image:
        raise InputError("images.model needs an image, and none is observed. Set env.pixels=true.")
    return _encoder_of(cfg, "actor", observation_space, build_vocabulary(cfg))


def build_critic_encoder(
    cfg: ActorCriticSettings,
    actor: modules.Encoder,
    observation_space: Space,
    *,
    apart: bool = False,
) -> modules.Encoder:
    """One that reads `critic.inputs`. If `actor` reads the same, it is its `sibling()`.

    Otherwise it has a normaliser of its own, and shares the trunks of the images that both read.
    With `apart` it shares only frozen trunks, so that the critics train nothing of the actor's.
    """
    keys = inputs_of(cfg, "critic", observation_space, text_key(cfg, observation_space))
    if keys == actor.in_keys and not apart:
        return actor.sibling()
    vocabulary = actor.vocabulary or build_vocabulary(cfg)
    encoder = _encoder_of(cfg, "critic", observation_space, vocabulary)
    images = (x for x in actor.modules() if isinstance(x, modules.ImageEncoder))
    trunks = {x.in_keys[0]: x for x in images if is_frozen(x) or not apart}
    for own in (x for x in encoder.modules() if isinstance(x, modules.ObservationEncoder)):
        for place, entry in enumerate(own.entries):
            own.parts[place] = trunks.get(entry.key, own.parts[place])
    return encoder


def _encoder_of(
    cfg: Settings, network: Network, whole: Space, vocabulary: Vocabulary
) -> modules.Encoder:
    key, normalizer = text_key(cfg, whole), None
    entries, inputs = observation_entries(whole, key), inputs_of(cfg, network, whole, key)
    space, unread = part_of(as_space(whole), inputs, key), {x.key for x in entries} - {*inputs}
    key = None if INSTRUCTION in unread else key
    if cfg.normalize:
        normalizer = modules.ObservationNormalizer(space, text_key=key)
    stored = _stored(cfg)
    # A run that resumes reads its images as its weights were trained to.
    reading = (stored.get("actor") or {}).get("encoder", {})
    encoder = modules.ObservationEncoder(
        space,
        normalizer=normalizer,
        trunk=_trunk(cfg, reading),
        vocabulary=vocabulary,
        text_key=key,
        images=[x for x in _further_images(cfg, entries) if x not in unread],
        channels=reading.get("channels", cfg.images.channels),
        neck=_neck(cfg, entries, stored),
    )
    if cfg.memory.cell is None:
        return encoder
    return modules.MemoryEncoder(encoder, env_spaces(cfg)[1], size=cfg.memory.size)


def _stored(cfg: Settings) -> Tree:
    """The policy of a run that resumes. Its models then need no download."""
    folder = cfg.run_dir or ""
    return read_policy(folder) if cfg.has_checkpoint and RunFolder(folder).policy.is_file() else {}


def _neck(cfg: Settings, entries: list[Entry], stored: Tree) -> int | None:
    """Without one, a critic is slow to see how an action's worth depends on a camera's picture.

    A small board is learnt faster without.
    """
    if cfg.images.neck != "auto":
        return cfg.images.neck
    folder = init_from(unnoted(cfg))
    if not (earlier := stored if folder is None else read_policy(folder)):
        shapes = (sorted(x.space.shape) for x in entries if isinstance(x.space, Box))
        return _NECK if any(len(x) > 1 and x[-2] >= SMALL_IMAGE for x in shapes) else None
    critics = (earlier["critics"] or {}).get("weights") or {}
    weights = {**critics, **weights_of(earlier["weights"], None)}
    return next((len(x) for name, x in weights.items() if ".necks." in name), None)


def _trunk(cfg: Settings, reading: Tree) -> str | modules.PretrainedTrunk:
    trunk, name, fine_tune = cfg.trunk, cfg.images.model, cfg.images.fine_tune
    if name is None:
        return trunk
    if isinstance(blueprint := reading.get("trunk"), dict):
        return modules.PretrainedTrunk(cast("Blueprint", blueprint))
    return modules.PretrainedTrunk.load(name, fine_tune=fine_tune)


def _further_images(cfg: Settings, entries: list[Entry]) -> list[Key]:
    names, keys = cfg.images.entries, {entry.name: entry.key for entry in entries}
    if names != "auto":
        return [keys.get(name, name) for name in names]
    is_wanted = cfg.trunk != "auto" or cfg.images.model is not None
    if not is_wanted or any(entry.kind == "image" for entry in entries):
        return []
    boxes = [entry for entry in entries if isinstance(entry.space, Box) and entry.kind == "vector"]
    return [
        entry.key
        for entry in boxes
        if len(entry.space.shape) > 1 and min(sorted(entry.space.shape)[-2:]) >= 3
    ]


def build_vocabulary(cfg: Settings) -> Vocabulary:
    vocabulary = Vocabulary(max_length=cfg.text.max_length, max_words=cfg.text.max_words)
    vocabulary.agree = _words_of_all_processes
    if cfg.text.model is None:
        return vocabulary
    stored = ((_stored(cfg).get("interface") or {}).get("vocabulary") or {}).get("model")
    model = SentenceModel(**stored) if stored else SentenceModel.load(cfg.text.model)
    return SentenceVocabulary(model)


def _words_of_all_processes(words: set[str]) -> set[str]:
    return set().union(*distributed.gather(words))


def text_key(cfg: Settings, observation_space: Space) -> str | None:
    """The entry that holds the instruction, or None if the default one is absent."""
    entries, key, float_ids = (
        observation_entries(observation_space),
        cfg.text.key,
        cfg.text.float_ids,
    )
    entry = next((entry for entry in entries if entry.path == (key,)), None)
    if entry is None and key != INSTRUCTION:
        names = [entry.name for entry in entries if entry.path]
        raise InputError(f"text.key={key}, but the observation's entries are {names}.")
    if entry is None or (key == INSTRUCTION and not _holds_ids(entry, float_ids)):
        return None
    return key


def _holds_ids(entry: Entry, float_ids: bool) -> bool:
    if entry.kind == "text":
        return True
    space = entry.space
    return len(space.shape) == 1 and (
        float_ids or (space.dtype.kind != "f" and np.min(getattr(space, "low", 0)) >= 0)
    )


def build_backbone(cfg: ActorCriticSettings, network: Network) -> LayeredBackbone:
    """The backbone that the `actor` or the `critic` settings name.

    Its widths are that network's `hidden`, or else the common one. `activation` and `unit_norm`
    apply to both networks.
    """
    own, hidden = {"actor": cfg.actor, "critic": cfg.critic}[network], cfg.hidden
    hidden = hidden if own.hidden is None else own.hidden
    options: dict[str, Any] = {"activation": cfg.activation, "unit_norm": cfg.unit_norm}
    if own.backbone == "plain":
        has_norm = network == "critic" and cfg.critic.layer_norm
        return modules.PlainBackbone(hidden, layer_norm=has_norm, **options)
    kind = modules.ResidualBackbone if own.backbone == "residual" else modules.BatchNormBackbone
    return kind(hidden, **options)


def build_head(cfg: ActorCriticSettings) -> modules.ValueHead | None:
    """The head that `critic.head` names, or None for a scalar, whose error the loss picks."""
    head, atoms, support = cfg.critic.head, cfg.critic.atoms, (cfg.critic.v_min, cfg.critic.v_max)
    if head == "categorical":
        if cfg.normalize_rewards == "bounded":
            return modules.CategoricalHead(atoms, *support, reach=RETURN_LIMIT)
        return modules.CategoricalHead(atoms, *support)
    return modules.QuantileHead(atoms) if head == "quantile" else None


def build_rainbow_network(
    cfg: RainbowSettings, observation_space: Space, action_space: Space
) -> modules.RainbowNetwork:
    """A new network, or the one in `kaixhin_weights`."""
    encoder_and_actions = build_encoder(cfg, observation_space), action_space
    options, file = cfg.network_options(), cfg.kaixhin_weights
    # A run that resumes has its own weights, and its settings give their shapes.
    if file is None or cfg.has_checkpoint:
        return modules.RainbowNetwork(*encoder_and_actions, **options).to(learner_device(cfg))
    if cfg.normalize or options["activation"] != "relu":
        raise InputError(
            "kaixhin_weights is a whole network: normalize and activation do not apply."
        )
    support = {name: options[name] for name in ("v_min", "v_max")}
    network = modules.import_kaixhin(file, observation_space, action_space, **support)  # type: ignore[arg-type]
    return network.to(learner_device(cfg))
