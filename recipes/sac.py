"""python sac.py env.id=Hopper-v5 seed=1"""

from trl_components import assembly
from trl_components.modules import SquashedGaussianActor


@assembly.recipe(assembly.SACSettings)
def main(cfg: assembly.SACSettings) -> None:
    """Soft actor-critic, for continuous actions."""
    actor, critics = assembly.build_networks(cfg, SquashedGaussianActor, *assembly.env_spaces(cfg))
    learner = assembly.build_sac(cfg, actor, critics)
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    control = assembly.build_control(cfg, actor, learner)

    with assembly.open_run(cfg) as run:
        run.track(
            policy=actor, collector=collector, learner=learner, replay=replay, control=control
        )
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            for batch in replay.batches(run.updates_due):
                metrics = learner.update(batch)
                replay.update_priority(batch["index"], metrics["td_error"])
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
