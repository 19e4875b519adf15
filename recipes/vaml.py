"""python vaml.py preset=hopper model.loss=vagram"""

from trl_components import assembly
from trl_components.data import mixed_batches
from trl_components.modules import SquashedGaussianActor


@assembly.recipe(assembly.VAMLSettings)
def main(cfg: assembly.VAMLSettings) -> None:
    """SAC that learns from short rollouts of a value-aware dynamics model."""
    spaces = assembly.env_spaces(cfg)
    actor, critics = assembly.build_networks(cfg, SquashedGaussianActor, *spaces)
    learner = assembly.build_sac(cfg, actor, critics)
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    dreamer, imagined = assembly.build_imagination(cfg, actor, *spaces)
    early_fitter, fitter = assembly.build_fitters(cfg, dreamer.model, learner.loss)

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
            for batch in mixed_batches(
                replay, imagined, run.updates_due, real_share=share, newest=fresh
            ):
                learner.update(batch)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
