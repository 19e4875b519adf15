"""python vaml.py env.id=Hopper-v5 total_steps=30000 eval.every=2500"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, data, modules, objectives
from trl_components.settings import VAMLSettings


def make_policy(cfg: VAMLSettings, observation_space: Space, action_space: Space) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = assembly.build_backbone(cfg, "actor")
    return modules.SquashedGaussianActor(
        encoder, action_space, backbone=backbone, min_log_std=cfg.min_log_std
    )


@assembly.recipe(VAMLSettings, policy=make_policy)
def main(cfg: VAMLSettings) -> None:
    """SAC that learns from short rollouts of a value-aware dynamics model."""
    spaces = assembly.env_spaces(cfg)
    actor = make_policy(cfg, *spaces)
    critics = modules.CriticEnsemble(
        actor.encoder.sibling(),
        actor.action_space,
        members=cfg.critic.members,
        backbone=assembly.build_backbone(cfg, "critic"),
        head=assembly.build_head(cfg),
    )
    loss = objectives.SACLoss(actor, critics, **cfg.loss_options())
    learner = assembly.build_learner(cfg, loss)
    collector = assembly.build_collector(cfg, actor, hold_noise=cfg.hold_noise)
    replay = assembly.build_replay(cfg, collector)
    dreamer, imagined = assembly.build_imagination(cfg, actor, *spaces)
    early_fitter, fitter = assembly.build_fitters(cfg, dreamer.model, loss)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor,
            collector=collector,
            learner=learner,
            control=assembly.build_control(cfg, actor, learner),
            replay=replay,
            dreamer=dreamer,
            imagined=imagined,
            early_fitter=early_fitter,
            fitter=fitter,
        )
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            share = cfg.real_share_at(run.steps)
            if run.round_is_whole and run.steps > cfg.warmup_steps and share < 1:
                if not len(imagined) or run.passed(cfg.model.fit_every):
                    is_young = run.steps < cfg.model.likelihood_steps
                    run.record(**(early_fitter if is_young else fitter).fit(replay.storage[:]))
                starts = replay.sample(cfg.rollout.per_step * collector.frames_per_batch)
                imagined.extend(dreamer.collect(starts, run.steps))
            fresh = cfg.rollout.per_step * cfg.rollout.keep_steps * dreamer.length_at(run.steps)
            learner.train(data.Mixture(replay, imagined, share, newest=fresh), run.updates_due)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
