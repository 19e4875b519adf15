"""`eval`: score or film a run's policy."""

import argparse

from trl_components.assembly.envs import close_kept, env_maker
from trl_components.assembly.playing import scorer
from trl_components.commands.reopening import reopened
from trl_components.process.seeding import derive_seed
from trl_components.runs.policies.video import check_video_path, record_video


def run(options: argparse.Namespace) -> None:
    if options.video is not None:
        check_video_path(options.video)
    cfg, policy = reopened(options, options.env)
    task = policy.task if cfg.plays_tasks else None
    if task is not None:
        print(f"Task {task}.")
    result = scorer(cfg, task=task)(policy)
    success = "" if result.success_rate is None else f", success {result.success_rate:.0%}"
    spread = f"standard deviation {result.std_return:.2f}"
    print(
        f"Return {result.mean_return:.2f} ({spread}){success} over {len(result.episodes)} episodes."
    )
    if options.video is not None:
        played = cfg.for_evaluation()
        played.env.native_vector = False
        frames = record_video(
            env_maker(played, task), policy, options.video, derive_seed(cfg.seed, "evaluation")
        )
        print(f"Wrote {frames} frames to {options.video}.")
    close_kept()
