"""`dataset`: a run's replay, or new episodes of its policy, as a Minari dataset."""

import argparse

import gymnasium as gym
import torch
from gymnasium.wrappers import TimeLimit
from tensordict import TensorDictBase

from trl_components.assembly.envs import close_kept, env_maker
from trl_components.assembly.hindsight import build_her
from trl_components.collectors import GymCollector
from trl_components.commands.reopening import reopened
from trl_components.data import ReplayBuffer
from trl_components.data.storage.columns import DONE, TRAJ_IDS
from trl_components.datasets.arrays import from_transitions
from trl_components.datasets.minari_format import new_dataset_folder, write_arrays
from trl_components.datasets.runs import (
    Replay,
    in_whole_episodes,
    is_switched_on,
    read_replay,
    unscaled,
)
from trl_components.envs.batched.interfaces import size_of
from trl_components.envs.batched.tensors import CUT
from trl_components.errors import InputError
from trl_components.process.seeding import derive_seed
from trl_components.runs import Policy
from trl_components.runs.files.folder import RunFolder
from trl_components.settings import Settings

_STEPS_AT_ONCE = 100


def run(options: argparse.Namespace) -> None:
    new_dataset_folder(options.id)
    if options.episodes is not None:
        cfg, policy = reopened(options)
        steps = RunFolder(options.run_dir).steps_at(options.step) if options.sample else None
        arrays, *spaces = play_episodes(cfg, policy, steps)
    elif options.sample or {options.seed, options.step, options.task} != {None}:
        raise InputError("--sample, --seed, --step and --task are for rollouts: add --episodes.")
    else:
        arrays, *spaces = read_replay(options.run_dir)
    repeat = RunFolder(options.run_dir).action_repeat()
    is_replay = options.episodes is None
    is_clipped = is_replay and is_switched_on(options.run_dir, "clip_rewards")
    folder = write_arrays(options.id, arrays, spaces[0], spaces[1], repeat, is_clipped)
    rewards, ends = arrays["rewards"], arrays["terminals"] | arrays["timeouts"]
    print(f"Wrote {len(rewards):,} steps in {ends.sum():,} episodes to {folder}.")
    if cut := arrays.get(f"infos/{CUT}", ends[:0]).sum():
        print(f"{cut:,} of them were cut when another copy was reset.")
    elif is_clipped:
        print("Their rewards are clipped to [-1, 1]. With --episodes they are raw.")
    elif is_replay and is_switched_on(options.run_dir, "life_loss_terminal"):
        print("Each is one life of a game. With --episodes they are whole games.")
    else:
        whole = in_whole_episodes(options.run_dir) if is_replay else slice(None)
        if count := ends[whole].sum():
            mean = rewards[whole].sum(dtype=float) / count
            print(f"{count:,} of them are known to be whole. Their mean return is {mean:.2f}.")


def play_episodes(cfg: Settings, policy: Policy, explore_at: int | None) -> Replay:
    """`eval.episodes` whole episodes of the training environment, each cut at `eval.max_steps`.

    It explores as training did after `explore_at` steps. With None it is deterministic.
    """
    explore = explore_at is not None
    noise = cfg.collector_options() if explore else {}
    played, seed = cfg.for_evaluation(1, as_in_training=True), derive_seed(cfg.seed, "dataset")
    info_keys, env = (
        build_her(cfg)[1],
        env_maker(played, policy.task if cfg.plays_tasks else None)(),
    )
    torch.manual_seed(seed)
    collector = GymCollector(
        TimeLimit(env, cfg.eval.max_steps) if isinstance(env, gym.Env) else env,
        policy.actor if explore else policy,
        frames_per_batch=size_of(env),
        seed=seed,
        info_keys=info_keys,
        text_key=policy.text_key,
        vocabulary=policy.vocabulary,
        **{name: x(explore_at) if callable(x) else x for name, x in noise.items()},
    )
    workspaces, chosen = _play(collector, cfg.eval.episodes, cfg.eval.max_steps)
    collector.shutdown()
    close_kept()
    replay = ReplayBuffer(sum(x.numel() for x in workspaces))  # It evens out rare entries of info.
    for workspace in workspaces:
        replay.extend(workspace)
    steps = replay[:]
    steps = steps[torch.isin(steps[TRAJ_IDS], torch.tensor(chosen))]
    spaces = collector.observation_space, collector.action_space
    arrays = from_transitions(steps, spaces[0], policy.text_key, policy.vocabulary)
    return unscaled(Replay(arrays, *spaces), collector.carried.now, policy.text_key)


def _play(
    collector: GymCollector, episodes: int, max_steps: int
) -> tuple[list[TensorDictBase], list[int]]:
    """The steps, and the ids of each environment's first episodes.

    Taking the episodes that finish first would favour short ones.
    """
    count = collector.num_envs
    workspaces: list[TensorDictBase] = []
    shares = [len(range(env, episodes, count)) for env in range(count)]
    finished: list[list[int]] = [[] for _ in shares]
    while any(len(ids) < share for ids, share in zip(finished, shares, strict=True)):
        if len(workspaces) * _STEPS_AT_ONCE > shares[0] * (max_steps + 1):
            raise InputError(f"Episodes do not end within {max_steps:,} steps. Add a time limit.")
        workspaces.append(steps := collector.collect(_STEPS_AT_ONCE * count).cpu())
        for ids, played, done in zip(finished, steps[TRAJ_IDS], steps[DONE], strict=True):
            ids += played[done[:, 0]].tolist()
    return workspaces, [x for ids, share in zip(finished, shares, strict=True) for x in ids[:share]]
