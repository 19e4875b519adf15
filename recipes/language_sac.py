"""python language_sac.py hindsight.method=hipss seed=1"""

from trl_components import assembly
from trl_components.modules import SquashedGaussianActor


@assembly.recipe(assembly.LanguageSACSettings)
def main(cfg: assembly.LanguageSACSettings) -> None:
    """SAC with hindsight instructions, for observations that say what to do."""
    actor, critics = assembly.build_networks(cfg, SquashedGaussianActor, *assembly.env_spaces(cfg))
    learner = assembly.build_sac(cfg, actor, critics)
    hindsight, info_keys = assembly.build_instruction_hindsight(cfg, actor.encoder)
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
            if hindsight is not None:
                if hindsight.writer is not None and run.passed(cfg.hindsight.fit_every):
                    hindsight.writer.fit(cfg.hindsight.fit_updates)
                    run.record(writer_accuracy=hindsight.writer.accuracy)
                run.record(hindsight_events=hindsight.events)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
