"""Settings and wiring of Rainbow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic.dataclasses import dataclass
from torchrl.objectives import HardUpdate

from trl_components.assembly import settings as types
from trl_components.assembly.auxiliary import AuxiliarySettings, with_auxiliary
from trl_components.assembly.devices import learner_device
from trl_components.assembly.encoders import build_encoder
from trl_components.assembly.optimizers import build_group, build_learner
from trl_components.assembly.settings import RULES, OptimizerSettings, Settings
from trl_components.collectors import GymCollector
from trl_components.envs.make import is_atari
from trl_components.errors import InputError
from trl_components.modules import RainbowNetwork, import_kaixhin
from trl_components.objectives import RainbowLoss
from trl_components.seeding import derive_seed, preserved_random_state
from trl_components.text import Vocabulary
from trl_components.training import Learner

_HELD_OUT_STATES = 500


@dataclass(config=RULES)
class RainbowOptimizers:
    critic: OptimizerSettings


@dataclass(config=RULES)
class RainbowSettings(Settings):
    recipe: ClassVar[str] = "rainbow"

    atoms: types.Count
    v_min: types.Number
    v_max: types.Number
    sigma0: types.NonNegative
    target_period: types.Count
    clip_rewards: bool | Literal["auto"]
    life_loss_terminal: bool
    eval_epsilon: types.Share
    kaixhin_weights: str | None
    optim: RainbowOptimizers
    auxiliary: AuxiliarySettings

    @property
    def clips_rewards(self) -> bool:
        return is_atari(self.env.id) if self.clip_rewards == "auto" else self.clip_rewards

    def evaluation_options(self) -> dict[str, Any]:
        return {"epsilon": self.eval_epsilon}


def build_rainbow_network(
    cfg: RainbowSettings, observation_space: Any, action_space: Any
) -> RainbowNetwork:
    if not isinstance(action_space, spaces.Discrete):
        fits = " Use the sac or td3 recipe." if isinstance(action_space, spaces.Box) else ""
        raise InputError(
            f"rainbow needs discrete actions, and {cfg.env.id} has {action_space}.{fits}"
        )
    support = {"v_min": cfg.v_min, "v_max": cfg.v_max}
    file = cfg.kaixhin_weights
    # A run that resumes has its own weights, and its settings give their shapes.
    if file is not None and (Path(file).expanduser().exists() or not cfg.has_checkpoint):
        if cfg.normalize:
            raise InputError("kaixhin_weights reads images alone, so normalize does not apply.")
        network = import_kaixhin(file, observation_space, action_space, **support)
        encoder: Any = network.encoder
        cfg.trunk = encoder.images[0].trunk
        cfg.hidden, cfg.atoms = network.options["hidden"], network.options["atoms"]
    else:
        network = RainbowNetwork(
            build_encoder(cfg, observation_space),
            action_space,
            hidden=cfg.hidden,
            atoms=cfg.atoms,
            sigma0=cfg.sigma0,
            **support,
        )
    return network.to(learner_device(cfg))


def build_rainbow(cfg: RainbowSettings, network: RainbowNetwork) -> Learner:
    """A `Learner` over `RainbowLoss` and the auxiliary losses that have a weight."""
    main = RainbowLoss(network, gamma=cfg.gamma)
    loss, keys, heads, updaters = with_auxiliary(
        cfg.auxiliary, main, network.encoder, network.action_space
    )
    group = build_group(
        cfg, cfg.optim.critic, ["loss_qvalue", *keys], [*network.parameters(), *heads]
    )
    target = HardUpdate(main, value_network_update_interval=cfg.target_period)
    return build_learner(cfg, loss, {"critic": group}, [target, *updaters])


def build_q_probe(cfg: RainbowSettings, network: RainbowNetwork) -> Callable[[], dict[str, float]]:
    """Measures the mean greedy Q on states from random play that training never sees."""
    encoder: Any = network.encoder
    own_words = Vocabulary(max_length=cfg.text.max_length, max_words=cfg.text.max_words)
    with preserved_random_state():
        seed = derive_seed(cfg.seed, "held out")
        np.random.seed(seed)
        collector = GymCollector(
            cfg.env_factory(),
            frames_per_batch=_HELD_OUT_STATES,
            seed=seed,
            text_key=getattr(encoder, "text_key", None),
            vocabulary=own_words,
        )
        states = collector.collect()[0].select(*network.in_keys)
        collector.shutdown()

    @torch.no_grad()
    def probe() -> dict[str, float]:
        batch = states.copy()
        if getattr(encoder, "vocabulary", None) is not None:  # It grows as the run goes on.
            texts = [own_words.decode(ids) for ids in states["instruction"].tolist()]
            batch["instruction"] = np.array([encoder.vocabulary.encode(text) for text in texts])
        return {"eval_q": network.q_values(batch.to(network.support.device)).amax(-1).mean().item()}

    return probe
