"""python continual.py scenario=pendulum method=packnet algorithm=sac"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import ContinualSettings


def make_policy(
    cfg: ContinualSettings, observation_space: Space, action_space: Space
) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = assembly.build_backbone(cfg, "actor")
    if cfg.algorithm == "td3":
        return modules.DeterministicActor(encoder, action_space, backbone=backbone)
    return modules.stochastic_actor(
        encoder, action_space, backbone=backbone, min_log_std=cfg.min_log_std
    )


def make_loss(cfg: ContinualSettings, actor: modules.Actor) -> objectives.BootstrapLoss:
    critics = modules.CriticEnsemble(
        assembly.build_critic_encoder(cfg, actor.encoder, assembly.env_spaces(cfg)[0]),
        actor.action_space,
        members=cfg.critic.members,
        backbone=assembly.build_backbone(cfg, "critic"),
        head=assembly.build_head(cfg),
    )
    loss = objectives.SACLoss if cfg.algorithm == "sac" else objectives.TD3Loss
    return loss(actor, critics, **cfg.loss_options())


@assembly.recipe(ContinualSettings, policy=make_policy)
def main(cfg: ContinualSettings) -> None:
    """SAC or TD3 over a sequence of tasks, by fine-tuning, anchoring or pruning."""
    sequence = assembly.TaskSequence(cfg, make_policy, make_loss)
    with assembly.open_run(cfg, stages=len(cfg.tasks)) as run:
        for task in range(run.stage, len(cfg.tasks)):
            parts = sequence.start(task)
            run.track(stage=task, **parts)
            collector, replay, learner = parts["collector"], parts["replay"], parts["learner"]
            while run.active or sequence.finetune_left != 0:
                if run.active:
                    replay.extend(collector.collect(run.frames_due))
                    updates = run.updates_due
                else:  # No new steps: PackNet fine-tunes what it kept on the task's buffer.
                    sequence.consolidate(replay, parts["control"], run.steps)
                    updates = sequence.take_finetune_updates(100)
                learner.train(replay, updates)
                run.report()
            sequence.finish_task()
            run.save()
        run.finish(**sequence.results())


if __name__ == "__main__":
    main()
