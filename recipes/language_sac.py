"""python language_sac.py hindsight.method=hipss seed=1"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import LanguageSACSettings


def make_policy(
    cfg: LanguageSACSettings, observation_space: Space, action_space: Space
) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = assembly.build_backbone(cfg, "actor")
    return modules.stochastic_actor(
        encoder, action_space, backbone=backbone, min_log_std=cfg.min_log_std
    )


@assembly.recipe(LanguageSACSettings, policy=make_policy)
def main(cfg: LanguageSACSettings) -> None:
    """SAC with hindsight instructions, for observations that say what to do."""
    observation_space, action_space = assembly.env_spaces(cfg)
    actor = make_policy(cfg, observation_space, action_space)
    critics = modules.CriticEnsemble(
        assembly.build_critic_encoder(cfg, actor.encoder, observation_space),
        action_space,
        members=cfg.critic.members,
        backbone=assembly.build_backbone(cfg, "critic"),
        head=assembly.build_head(cfg),
    )
    loss = objectives.SACLoss(actor, critics, **cfg.loss_options())
    learner = assembly.build_learner(cfg, loss)
    hindsight, info_keys = assembly.build_instruction_hindsight(cfg, actor.encoder)
    collector = assembly.build_collector(cfg, actor, hold_noise=cfg.hold_noise, info_keys=info_keys)
    replay = assembly.build_replay(cfg, collector, hindsight)
    control = assembly.build_control(cfg, actor, learner)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor, collector=collector, learner=learner, replay=replay, control=control
        )
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            if hindsight is not None:
                if hindsight.writer is not None and run.passed(cfg.hindsight.fit_every):
                    hindsight.writer.fit(cfg.hindsight.fit_updates)
                    run.record(writer_accuracy=hindsight.writer.accuracy)
                run.record(hindsight_events=hindsight.events)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
