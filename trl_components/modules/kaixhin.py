"""Importing weights saved by github.com/Kaixhin/Rainbow."""

import re
from pathlib import Path

import torch
from gymnasium import spaces
from torch import Tensor

from trl_components.errors import InputError
from trl_components.modules.encoders.observation import ObservationEncoder
from trl_components.modules.rainbow import RainbowNetwork

_STREAMS = {
    "fc_h_v": "value.hidden",
    "fc_z_v": "value.output",
    "fc_h_a": "advantage.hidden",
    "fc_z_a": "advantage.output",
}


def import_kaixhin(
    path: str | Path,
    observation_space: spaces.Space,
    action_space: spaces.Discrete,
    *,
    v_min: float = -10.0,
    v_max: float = 10.0,
) -> RainbowNetwork:
    """The network in such a file. Its trunk, width and atoms follow from the file.

    The file does not hold the support, so `v_min` and `v_max` must be those it was trained with.
    Stored noise and auxiliary heads are left out.
    """
    stored, trunk = _read(path)
    atoms, width = stored["fc_z_v.weight_mu"].shape
    encoder = ObservationEncoder(observation_space, trunk=trunk)
    if encoder.in_keys != ["pixels"]:
        raise InputError(f"{path} holds a network for images, not for {observation_space}.")
    network = RainbowNetwork(
        encoder, action_space, hidden=[width], atoms=atoms, v_min=v_min, v_max=v_max
    )
    weights = {}
    for name, own in network.state_dict().items():
        theirs = name.removeprefix("encoder.parts.0.")
        for their_layer, our_layer in _STREAMS.items():
            theirs = theirs.replace(our_layer, their_layer)
        if theirs not in stored:
            raise InputError(f"{path} lacks the entry {theirs}.")
        if stored[theirs].shape != own.shape:
            actions = f" It has {len(stored[theirs]) // atoms} actions." * ("fc_z_a" in theirs)
            raise InputError(
                f"{path} does not fit {observation_space.shape} images and {action_space.n} "
                f"actions: {theirs} is {tuple(stored[theirs].shape)}, "
                f"not {tuple(own.shape)}.{actions}"
            )
        weights[name] = stored[theirs]
    network.load_state_dict(weights)
    return network


def shape_in(path: str | Path) -> dict[str, object]:
    """The settings that describe the file's network."""
    stored, trunk = _read(path)
    atoms, width = stored["fc_z_v.weight_mu"].shape
    return {"trunk": trunk, "hidden": [width], "atoms": atoms}


def _layer_name(match: re.Match) -> str:
    return f"convs.{2 * int(match[1]) - 2}."


def _read(path: str | Path) -> tuple[dict[str, Tensor], str]:
    """The weights, and the name of their trunk."""
    if not (path := Path(path).expanduser()).is_file():
        raise InputError(f"There is no file of weights at {path}.")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many kinds.
        raise InputError(f"Cannot read {path} as a plain torch state dict.") from error
    items = stored.items() if isinstance(stored, dict) else ()
    stored = {str(name): value for name, value in items if isinstance(value, Tensor)}
    if "fc_z_v.weight_mu" not in stored or stored["fc_z_v.weight_mu"].ndim != 2:
        raise InputError(f"{path} is not a Kaixhin/Rainbow state dict: it has no fc_z_v.weight_mu.")
    if "conv1.weight" in stored:  # The oldest files count layers from 1, and have padding.
        renamed = {re.sub(r"^conv([123])\.", _layer_name, name): x for name, x in stored.items()}
        return renamed, "canonical_padded"
    return stored, "canonical" if "convs.4.weight" in stored else "data_efficient"
