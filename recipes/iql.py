"""python iql.py data.source=logs.hdf5 env.id=Hopper-v5"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import IQLSettings


def make_policy(cfg: IQLSettings, observation_space: Space, action_space: Space) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = assembly.build_backbone(cfg, "actor")
    return modules.GaussianActor(
        encoder, action_space, backbone=backbone, min_log_std=cfg.min_log_std
    )


@assembly.recipe(IQLSettings, policy=make_policy)
def main(cfg: IQLSettings) -> None:
    """Implicit Q-learning from logged data, for continuous actions."""
    observation_space, action_space = assembly.env_spaces(cfg)
    actor = make_policy(cfg, observation_space, action_space)
    # Apart, so that beta=0 is plain cloning from images too.
    encoder = assembly.build_critic_encoder(cfg, actor.encoder, observation_space, apart=True)
    backbone = assembly.build_backbone(cfg, "critic")
    critics = modules.CriticEnsemble(
        encoder, action_space, members=cfg.critic.members, backbone=backbone
    )
    value = modules.ValueNetwork(encoder.sibling(), backbone=backbone)
    loss = objectives.IQLLoss(actor, critics, value, **cfg.loss_options())
    learner = assembly.build_learner(cfg, loss)
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    control = assembly.build_control(cfg, actor, learner)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor, collector=collector, learner=learner, replay=replay, control=control
        )
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
