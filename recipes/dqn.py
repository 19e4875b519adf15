"""python dqn.py env.id=LunarLander-v3 total_steps=300000"""

from __future__ import annotations

from gymnasium import Space

from trl_components import assembly, modules, objectives
from trl_components.settings import DQNSettings


def make_policy(cfg: DQNSettings, observation_space: Space, action_space: Space) -> modules.QActor:
    encoder = assembly.build_encoder(cfg, observation_space)
    backbone = modules.PlainBackbone(cfg.hidden, activation=cfg.activation)
    return modules.QNetwork(encoder, action_space, backbone=backbone, dueling=cfg.dueling)


@assembly.recipe(DQNSettings, policy=make_policy)
def main(cfg: DQNSettings) -> None:
    """Double DQN, for discrete actions."""
    network = make_policy(cfg, *assembly.env_spaces(cfg))
    learner = assembly.build_learner(cfg, objectives.DQNLoss(network, **cfg.loss_options()))
    hindsight, info_keys = assembly.build_her(cfg)
    collector = assembly.build_collector(
        cfg,
        network,
        info_keys=info_keys,
        terminal_info_key="lost_life" if cfg.life_loss_terminal else None,
        **cfg.collector_options(),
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
