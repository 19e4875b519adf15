"""The collector and the evaluations, from settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from trl_components.actions.masks import is_mask
from trl_components.assembly.devices import resolve_device
from trl_components.assembly.envs import env_maker
from trl_components.assembly.networks import build_vocabulary
from trl_components.assembly.statistics import fit_normalizers
from trl_components.collectors import Evaluation, GymCollector, evaluate
from trl_components.collectors.acting.compiled import CompiledActing
from trl_components.collectors.probes import HeldOutValues
from trl_components.envs.statistics.normalizers import Normalizers, holding
from trl_components.envs.statistics.records import carried_by, layers_of
from trl_components.errors import InputError
from trl_components.graphs.cache import BREAK_EVEN_UPDATES
from trl_components.modules import QActor
from trl_components.modules.encoders.base import share_text, text_use
from trl_components.process import distributed
from trl_components.process.seeding import derive_seed, preserved_random_state
from trl_components.runs.live.control import ControlRollouts
from trl_components.settings import ActorCriticSettings, Settings
from trl_components.spaces import INSTRUCTION
from trl_components.training import Learner, Schedule


def schedule_of(cfg: Settings) -> Schedule:
    data = cfg.data
    if data.updates and data.source is None:
        raise InputError(
            f"This run makes data.updates={data.updates} on logged data: set data.source to an "
            ".npz or HDF5 file, a Minari dataset or a run folder."
        )
    return Schedule(
        total_steps=cfg.total_steps,
        warmup_steps=cfg.warmup_steps,
        updates_per_step=cfg.updates_per_step,
        round_steps=cfg.round_steps,
        num_envs=cfg.env.num_envs,
        offline_updates=data.updates,
    )


def build_collector(cfg: Settings, policy: nn.Module, **options: Any) -> GymCollector:
    """`options` go to `GymCollector`, and take the place of what the settings would give.

    The collector shows every workspace to the policy's normalisers, and to those of the loss once a
    run tracks both. A function for `epsilon` or `exploration_noise` is given the steps of all
    processes together.
    """
    for name in ("epsilon", "exploration_noise"):
        if callable(given := options.get(name)):
            options[name] = lambda frames, of=given: of(frames * distributed.world_size())
    if "env" not in options:
        _check_info_is_not_lost(cfg, options.get("info_keys", ()))
    schedule, declared = schedule_of(cfg), text_use(policy)
    usual = {
        "env": env_maker(cfg),
        "frames_per_batch": schedule.round_frames,
        "num_envs": cfg.env.num_envs,
        "seed": derive_seed(cfg.seed, "collector", distributed.rank()),
        "init_random_frames": 0 if schedule.offline_updates else schedule.warmup_frames,
        "subprocesses": cfg.env.subprocesses,
        "policy_device": cfg.act_device and resolve_device("act_device", cfg.act_device),
        "vocabulary": declared.vocabulary or build_vocabulary(cfg),
        "text_key": declared.key or (None if cfg.text.key == INSTRUCTION else cfg.text.key),
    }
    is_long = schedule.total_updates >= BREAK_EVEN_UPDATES
    compiles = is_long if cfg.compile == "auto" else cfg.compile
    if policy is not None and (compiles or cfg.cuda_graphs):
        usual["wrap_call"] = CompiledActing(policy, compile=compiles, cuda_graphs=cfg.cuda_graphs)
    collector = GymCollector(policy=policy, **{**usual, **options})
    if collector.num_envs != cfg.env.num_envs and not options.keys() & {"env", "num_envs"}:
        hint = "" if cfg.env.is_batch else ", or env.native_vector=true if it takes num_envs"
        raise InputError(
            f"The environment is a batch: set env.num_envs={collector.num_envs}{hint}."
        )
    is_masked = any(is_mask(entry.key) for entry in collector.entries)
    if is_masked and cfg.env.action_repeat > 1 and "env" not in options:
        raise InputError(
            "env.action_repeat does not combine with action masks, since a move may be illegal "
            "by the time it is repeated."
        )
    share_text(policy, collector.text_key, collector.vocabulary)
    fit_normalizers(collector, policy)
    return collector


def _check_info_is_not_lost(cfg: Settings, keys: Sequence[str] | Mapping[str, object]) -> None:
    if isinstance(keys, Mapping):
        amounts = [key for key, usual in keys.items() if np.asarray(usual).dtype.kind == "f"]
    else:
        amounts = [key for key in ([keys] if isinstance(keys, str) else keys) if key[-1:] != "?"]
    if amounts and cfg.env.action_repeat > 1:
        raise InputError(
            "env.action_repeat adds up rewards, and keeps only the last step's "
            f"info[{amounts[0]!r}]. If that is what you need, ask for '{amounts[0]}?'. For a cost, "
            "repeat actions in a wrapper that adds it up."
        )


def scorer(
    cfg: Settings, purpose: str = "evaluation", task: int | None = None, **options: Any
) -> Callable[[nn.Module | None], Evaluation]:
    """Evaluates on seeds that are fixed by the run's seed and `purpose`.

    Only evaluation itself plays `eval.env`. Choosing a policy by it would bias its score.
    """
    episodes = options.get("episodes", cfg.eval.episodes)
    played = cfg.for_evaluation(episodes, as_in_training=purpose != "evaluation")
    usual = {
        "env": env_maker(played, task),
        "episodes": episodes,
        "num_envs": played.env.num_envs,
        "subprocesses": played.env.subprocesses,
        "seed": derive_seed(cfg.seed, purpose),
        "max_steps": cfg.eval.max_steps,
        **cfg.evaluation_options(),
    }
    return lambda policy: evaluate(policy=policy, **{**usual, **options})


def build_control(
    cfg: ActorCriticSettings, actor: nn.Module, learner: Learner, **options: Any
) -> ControlRollouts | None:
    """Control rollouts of `actor`, or None if they are off. `options` go to `evaluate`."""
    control = dataclasses.replace(cfg.control)
    if not (control.every and cfg.has_env):
        return None
    score = scorer(cfg, "control", episodes=control.episodes, **options)
    return ControlRollouts(
        learner.loss,
        lambda: distributed.on_first(lambda: score(actor)),
        every=control.every,
        keep_best=control.keep == "best",
        charge=control.charge,
    )


def build_q_probe(cfg: Settings, network: QActor) -> Callable[[], dict[str, float]]:
    """Measures the mean greedy Q on states from random play that training never sees."""
    if not cfg.has_env:
        return dict
    make = env_maker(cfg.for_evaluation(as_in_training=True))
    seed = derive_seed(cfg.seed, "held out")
    once = HeldOutValues(make, network, seed=seed)

    def probe() -> dict[str, float]:
        carried = carried_by(network)
        if carried is None or not layers_of(carried.now, "observations"):
            return once()

        # The same states, as the network would be shown them now.
        with preserved_random_state(), holding(Normalizers(env := make()), carried):
            return HeldOutValues(env, network, seed=seed)()

    return probe
