"""python rainbow.py preset=atari100k env.id=ALE/Alien-v5"""

from trl_components import assembly


@assembly.recipe(assembly.RainbowSettings)
def main(cfg: assembly.RainbowSettings) -> None:
    """Rainbow with optional auxiliary losses, for discrete actions."""
    network = assembly.build_rainbow_network(cfg, *assembly.env_spaces(cfg))
    learner = assembly.build_rainbow(cfg, network)
    lost_life = "lost_life" if cfg.life_loss_terminal else None
    collector = assembly.build_collector(cfg, network, terminal_info_key=lost_life)
    replay = assembly.build_replay(cfg, collector)
    probe = assembly.build_q_probe(cfg, network)

    with assembly.open_run(cfg) as run:
        run.track(policy=network, collector=collector, learner=learner, replay=replay, probe=probe)
        while run.active:
            workspace = collector.collect(run.frames_due)
            if cfg.clips_rewards:
                workspace["next", "reward"].clamp_(-1, 1)  # Reported returns stay raw.
            replay.extend(workspace)
            for batch in replay.batches(run.updates_due):
                metrics = learner.update(batch)
                replay.update_priority(batch["index"], metrics["td_error"])
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
