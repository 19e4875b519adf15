"""python rainbow.py preset=atari100k env.id=ALE/Alien-v5"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import RainbowSettings


def make_policy(
    cfg: RainbowSettings, observation_space: Space, action_space: Space
) -> modules.RainbowNetwork:
    if cfg.kaixhin_weights is not None:
        return assembly.build_rainbow_network(cfg, observation_space, action_space)
    encoder = assembly.build_encoder(cfg, observation_space)
    return modules.RainbowNetwork(encoder, action_space, **cfg.network_options())


@assembly.recipe(RainbowSettings, policy=make_policy)
def main(cfg: RainbowSettings) -> None:
    """Rainbow with optional auxiliary losses, for discrete actions."""
    network = make_policy(cfg, *assembly.env_spaces(cfg))
    loss = objectives.RainbowLoss(network, gamma=cfg.gamma)
    learner = assembly.build_learner(cfg, loss)
    lost_life = "lost_life" if cfg.life_loss_terminal else None
    hindsight, info_keys = assembly.build_her(cfg)
    collector = assembly.build_collector(
        cfg, network, info_keys=info_keys, terminal_info_key=lost_life
    )
    replay = assembly.build_replay(cfg, collector, hindsight)
    probe = assembly.build_q_probe(cfg, network)

    with assembly.open_run(cfg) as run:
        run.track(policy=network, collector=collector, learner=learner, replay=replay, probe=probe)
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
