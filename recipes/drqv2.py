"""MUJOCO_GL=egl python drqv2.py env.id=dm_control/cheetah-run-v0"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import DrQV2Settings


def make_policy(cfg: DrQV2Settings, observation_space: Space, action_space: Space) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = assembly.build_backbone(cfg, "actor")
    return modules.DeterministicActor(encoder, action_space, backbone=backbone)


@assembly.recipe(DrQV2Settings, policy=make_policy)
def main(cfg: DrQV2Settings) -> None:
    """DrQ-v2, for continuous actions from pixels."""
    observation_space, action_space = assembly.env_spaces(cfg)
    actor = make_policy(cfg, observation_space, action_space)
    critics = modules.CriticEnsemble(
        assembly.build_critic_encoder(cfg, actor.encoder, observation_space),
        action_space,
        members=cfg.critic.members,
        backbone=assembly.build_backbone(cfg, "critic"),
        head=assembly.build_head(cfg),
    )
    for network in (actor, critics):
        modules.draw_orthogonal(network)
    loss = objectives.DrQV2Loss(actor, critics, **cfg.loss_options())
    learner = assembly.build_learner(cfg, loss)  # It adds the random shift.
    noise = cfg.noise.schedule()
    collector = assembly.build_collector(cfg, actor, exploration_noise=noise)
    replay = assembly.build_replay(cfg, collector)
    control = assembly.build_control(cfg, actor, learner)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor, collector=collector, learner=learner, replay=replay, control=control
        )
        while run.active:
            loss.policy_noise.fill_(noise(run.steps))
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
