"""python td7.py env.id=Hopper-v5 seed=1"""

from __future__ import annotations

from gymnasium.spaces import Space, flatdim

from trl_components import assembly, modules, objectives
from trl_components.settings import TD7Settings


def make_policy(
    cfg: TD7Settings, observation_space: Space, action_space: Space
) -> modules.DeterministicActor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = modules.EmbeddingBackbone(cfg.hidden, activation=cfg.activation)
    return modules.DeterministicActor(encoder, action_space, backbone=backbone)


@assembly.recipe(TD7Settings, policy=make_policy)
def main(cfg: TD7Settings) -> None:
    """TD3 with learned embeddings and priorities, for continuous actions."""
    observation_space, action_space = assembly.env_spaces(cfg)
    actor = make_policy(cfg, observation_space, action_space)
    backbone = modules.EmbeddingBackbone(
        cfg.hidden, activation=cfg.critic_activation, actions=flatdim(action_space)
    )
    encoder = assembly.build_critic_encoder(cfg, actor.encoder, observation_space)
    critics = modules.CriticEnsemble(
        encoder, action_space, members=cfg.critic.members, backbone=backbone
    )
    loss = objectives.TD7Loss(
        actor, critics, gamma=cfg.gamma, policy_noise=cfg.policy_noise, noise_clip=cfg.noise_clip
    )
    learner, period = assembly.build_learner(cfg, loss), cfg.target_interval()
    hindsight, info_keys = assembly.build_her(cfg)
    collector = assembly.build_collector(
        cfg, actor, exploration_noise=cfg.exploration_noise, info_keys=info_keys
    )
    replay = assembly.build_replay(cfg, collector, hindsight, one_step=True)
    control = assembly.build_control(cfg, actor, learner)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor, collector=collector, learner=learner, replay=replay, control=control
        )
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            end = learner.updates + run.updates_due
            while learner.updates < end:  # New steps' priority is set anew when the targets move.
                learner.train(replay, min(end - learner.updates, period - learner.updates % period))
                if cfg.replay.prioritized and learner.updates % period == 0:
                    replay.sampler.reset_largest()
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
