"""python goal_sac.py env.id=FetchReach-v4 seed=1"""

from trl_components import assembly
from trl_components.modules import SquashedGaussianActor


@assembly.recipe(assembly.GoalSACSettings)
def main(cfg: assembly.GoalSACSettings) -> None:
    """SAC with hindsight goals, for Gymnasium goal environments."""
    actor, critics = assembly.build_networks(cfg, SquashedGaussianActor, *assembly.env_spaces(cfg))
    learner = assembly.build_sac(cfg, actor, critics)
    hindsight, info_keys = assembly.build_her(cfg)
    collector = assembly.build_collector(cfg, actor, info_keys=info_keys)
    replay = assembly.build_replay(cfg, collector, hindsight)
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
