"""Replay, from settings."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDict

from trl_components.actions.choices import Choices
from trl_components.actions.masks import check_signs
from trl_components.actions.space import ActionSpace
from trl_components.assembly.devices import learner_device, resolve_device
from trl_components.assembly.envs import briefly, env_maker
from trl_components.assembly.init_from import init_from, take_words
from trl_components.assembly.networks import RETURN_LIMIT
from trl_components.assembly.statistics import fit_to_logged, scaled_in_source
from trl_components.collectors import GymCollector
from trl_components.data import (
    GoalHindsight,
    MixedBuffer,
    PrioritySampler,
    ReplayBuffer,
    ReplayStorage,
    RewardScaler,
)
from trl_components.data.hindsight.base import Hindsight
from trl_components.data.mixing import digest_of
from trl_components.data.storage import sizing
from trl_components.datasets import load_dataset
from trl_components.datasets.arrays import MASK_BEFORE
from trl_components.envs.statistics.records import scaled_kinds
from trl_components.errors import InputError
from trl_components.modules import ImageEncoder, MemoryEncoder
from trl_components.modules.encoders.base import text_use
from trl_components.process import working_folder
from trl_components.runs.files.checkpoints import Checkpoints
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import read_policy
from trl_components.settings import Settings
from trl_components.settings.base import AuxiliarySettings
from trl_components.settings.section import group_of
from trl_components.settings.usage import unnoted
from trl_components.spaces import ACTION_MASK, INSTRUCTION
from trl_components.tensordicts import leaves
from trl_components.text import UTF8


def build_replay(
    cfg: Settings,
    collector: GymCollector,
    hindsight: Hindsight | None = None,
    *,
    one_step: bool = False,
) -> ReplayBuffer:
    """A buffer for what `collector` yields. One that will not fit is refused now.

    With `one_step`, n-step samples also hold their first step, as auxiliary losses may ask too.
    With `data.source` it is a `MixedBuffer`, and the policy's normalisers are shown the data,
    unless they have statistics already, as from `init_from`.
    """
    # It is the loss that applies gamma. Ours would use their own, whatever replay is given.
    replay, gamma = dataclasses.replace(cfg.replay), unnoted(cfg).gamma
    if hindsight is not None and replay.prioritized:
        raise InputError(
            "Hindsight and replay.prioritized do not combine. A step has one priority but gets "
            "a new goal at each draw, so the error under one goal would weight it under all "
            "others. Set replay.prioritized=false. replay.n_step does combine with hindsight."
        )
    device, scratch_dir = replay_place(cfg)
    layers = () if collector.policy is None else list(collector.policy.modules())
    images = [x.in_keys[0] for x in layers if isinstance(x, ImageEncoder)]
    frames = sizing.frame_stacks(collector.entries, stack=1, images=images)
    if collector.plays_tensors:  # Frames are compared on the host.
        frames = {}
    elif frames and not cfg.env.is_batch:
        with env_maker(cfg)() as env:
            stack = sizing.stack_size(env)
        frames = sizing.frame_stacks(collector.entries, stack=stack, images=images)
    step_bytes = sizing.step_bytes(
        collector.entries,
        action_size=math.prod(ActionSpace(collector.action_space).shape),
        text_bytes=collector.vocabulary.encode("").nbytes,
        frames=frames,
    )
    if "observations" in scaled_kinds(collector.carried.now):  # Both are also kept raw.
        step_bytes += sum(
            8 * math.prod(x.space.shape) for x in collector.entries if x.kind == "vector"
        )
    if (auxiliary := group_of(cfg, AuxiliarySettings)) is not None and replay.n_step > 1:
        one_step = one_step or auxiliary.needs_one_step
    options: dict[str, Any] = {
        "n_step": replay.n_step,
        "gamma": gamma if replay.n_step > 1 else None,
    }
    options |= {"one_step": one_step, "device": device, "scratch_dir": scratch_dir}
    batch_size, data = cfg.batch_size, dataclasses.replace(cfg.data)
    if any(isinstance(layer, MemoryEncoder) for layer in layers):
        options |= {"window": cfg.memory.window, "burn_in": cfg.memory.burn_in}
        batch_size = max(1 + bool(data.source), batch_size // cfg.memory.window)
    has_text = any(entry.kind in ("text", "tokens") for entry in collector.entries)
    # The rows of two storages must have one length.
    trims = has_text and text_use(collector.policy).ignores_padding and data.source is None
    storage = ReplayStorage(
        replay.capacity,
        hindsight=hindsight,
        frames=frames,
        padded=INSTRUCTION if trims else None,
        recent=replay.recent,
        recent_draws=replay.recent_draws,
        num_envs=collector.num_envs,
        **options,
    )
    if cfg.total_steps:
        step_bytes += storage.order_bytes + 8 * replay.prioritized
        sizing.check_replay_fits(replay.capacity * step_bytes, device, scratch_dir)
    sampler = None
    if replay.prioritized:
        sampler = PrioritySampler(
            replay.capacity,
            alpha=replay.alpha,
            beta=replay.beta,
            beta_batches=replay.beta_updates,
            unit_weight=replay.unit_weight,
        )
    scaler = None
    if cfg.normalize_rewards != "none":
        limit = _return_limit(unnoted(cfg)) if cfg.normalize_rewards == "bounded" else None
        scaler = RewardScaler(gamma, limit=limit)
    common: dict[str, Any] = {"batch_size": batch_size, "sampler": sampler}
    common |= {"reward_scaler": scaler, "clip_rewards": cfg.clips_rewards}
    if data.source is None:
        return ReplayBuffer(storage, **common)
    # The events of instruction hindsight are its own buffer's, so logged rows keep their words.
    shared = hindsight if isinstance(hindsight, GoalHindsight) else None
    logged, digest = _logged(cfg, data.source, collector, needs_info=shared is hindsight)
    if device.type != "cpu":
        sizing.check_replay_fits(logged.bytes(), device, None, "the amount of data")
    options["scratch_dir"] = None
    second = ReplayStorage(len(logged), hindsight=shared, **options)
    mixed = MixedBuffer(
        storage, logged, share=data.share, logged_storage=second, digest=digest, **common
    )
    fit_to_logged(collector, mixed.logged)
    return mixed


def _logged(
    cfg: Settings, source: str, collector: GymCollector, needs_info: bool
) -> tuple[TensorDict, str | None]:
    """The data, treated as the collector's own steps are, and any digest to know it by."""
    has_mask = any(entry.kind == "info_mask" for entry in collector.entries)
    if any(entry.kind == "text" for entry in collector.entries):
        _restore_words(cfg, collector)
    info_keys = collector.info_keys if needs_info else []
    logged = load_dataset(
        source,
        collector.observation_space,
        collector.action_space,
        info_keys=[*info_keys, *[ACTION_MASK, MASK_BEFORE] * has_mask],
        text_key=collector.text_key,
        vocabulary=collector.vocabulary,
        time_limit=None if collector.plays_tensors else _time_limit(cfg),
        limit_is_terminal=cfg.data.limit_is_terminal,
        rescale_actions=cfg.data.rescale_actions,
        filter_key=cfg.data.filter_key,
        action_repeat=cfg.env.action_repeat,
        raw_rewards=cfg.total_steps > 0 and not cfg.clips_rewards,
        as_scaled=scaled_in_source(cfg, source, collector),
    )
    found = {path[2].removesuffix(UTF8) for path in leaves(logged) if path[:2] == ("next", "info")}
    if missing := [f"infos/{key}" for key in info_keys if key not in found]:
        warnings.warn(
            f"{source} has no {', '.join(missing)}, which this run keeps for its own steps. "
            "The logged steps go without, also when hindsight judges them.",
            stacklevel=1,
        )
    if ActionSpace(collector.action_space).sizes:
        check_signs(logged)
    if has_mask:
        shape = collector.entries[-1].space.shape
        if logged.get(("next", ACTION_MASK), torch.zeros(0)).shape[1:] != shape:
            raise InputError(
                f"The environment masks actions, and {source} has no infos/action_mask with "
                f"{shape[0]} flags for each step, concatenated."
            )
        before = _masks_before(logged)
        _check_mask_timing(source, logged, before, Choices(collector.action_space))
        # Release 0.2.0 had ones here, and its runs resume only beside the same digest.
        digest = digest_of(logged.set(ACTION_MASK, torch.ones_like(before)))
        return logged.set(ACTION_MASK, before), digest
    return logged, None


def _masks_before(logged: TensorDict) -> torch.Tensor:
    """Other libraries log only the mask after each step, so a first step's is not known."""
    if (own := logged.pop(("next", "info", MASK_BEFORE), None)) is not None:
        logged.filter_empty_()
        return own.float()
    after, done = (logged["next", name].roll(1, 0) for name in (ACTION_MASK, "done"))
    return after.masked_fill(done, 1)


def _check_mask_timing(
    source: str, logged: TensorDict, before: torch.Tensor, choices: Choices
) -> None:
    chosen = choices.one_hot(logged["action"])
    illegal = (chosen & ~choices.never_empty(before != 0)).any(-1).sum()
    if illegal and logged["next", ACTION_MASK][chosen].all():
        raise InputError(
            f"In {source}, infos/action_mask seems to be the mask that each action was chosen "
            f"under: read as the mask after the step, it makes {illegal:,} moves illegal. Save it "
            "as infos/action_mask_before, and the mask after each step as infos/action_mask."
        )


def _time_limit(cfg: Settings) -> int | None:
    """None if it is not known, as under a wrapper, which may repeat actions."""
    if cfg.env.wrappers or cfg.env.is_batch or cfg.env.action_repeat > 1:
        return None
    with briefly(env_maker(cfg)) as env:
        spec = env.spec if isinstance(env, gym.Env) else None
        return None if spec is None else spec.max_episode_steps


def _restore_words(cfg: Settings, collector: GymCollector) -> None:
    """Words that the networks already know keep their ids, and the data's others follow them."""
    if (folder := init_from(unnoted(cfg))) is not None:
        take_words(read_policy(folder), collector.vocabulary)
    if not cfg.has_checkpoint:
        return
    checkpoints = Checkpoints(
        RunFolder(cfg.run_dir or "").checkpoints, unnoted(cfg).checkpoint.keep
    )
    if (stored := checkpoints.load_newest()) is not None:
        collector.vocabulary.load_state_dict(stored["parts"]["collector"]["vocabulary"])


def _return_limit(cfg: Settings) -> float:
    """The nearest fixed end of the critics' support, of those that bound a return's size."""
    low, high = cfg.return_bounds()
    sizes = [sign * end for sign, end in ((-1, low), (1, high)) if not isinstance(end, str)]
    return min((size for size in sizes if size > 0), default=RETURN_LIMIT)


def replay_place(cfg: Settings) -> tuple[torch.device, Path | None]:
    """The device of replay, and its folder if it is memory-mapped."""
    name = cfg.replay.device or ("cpu" if cfg.replay.memmap else str(learner_device(cfg)))
    folder = working_folder.start() / Path(cfg.run_dir or "runs").expanduser()
    return resolve_device("replay.device", name), folder if cfg.replay.memmap else None
