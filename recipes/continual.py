"""python continual.py scenario=pendulum method=packnet algorithm=sac"""

from trl_components import assembly


@assembly.recipe(assembly.ContinualSettings)
def main(cfg: assembly.ContinualSettings) -> None:
    """SAC or TD3 over a sequence of tasks, by fine-tuning, anchoring or pruning."""
    sequence = assembly.TaskSequence(cfg)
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
                for batch in replay.batches(updates):
                    metrics = learner.update(batch)
                    replay.update_priority(batch["index"], metrics["td_error"])
                run.report()
            sequence.finish_task()
            run.save()
        run.finish(**sequence.results())


if __name__ == "__main__":
    main()
