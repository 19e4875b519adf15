"""SAC with a backbone and a quantile loss of your own.

python own_method.py env.id=Hopper-v5 quantiles=32 run_dir=runs/mine
"""

import torch
from gymnasium import Space
from torch import Tensor, nn

from trl_components import assembly, modules, objectives, settings


class MySettings(settings.SACSettings):
    quantiles: int = 16


class Pinball(modules.ValueHead):
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        fractions = (torch.arange(self.size, device=outputs.device)[:, None] + 0.5) / self.size
        error = target.unsqueeze(-2) - outputs.unsqueeze(-1)  # [critics, batch, ours, target's]
        return torch.maximum(fractions * error, (fractions - 1) * error).mean((-2, -1))


def gated(hidden: list[int]) -> modules.Backbone:
    def make(in_features: int, out_features: int) -> nn.Module:
        pairs = zip([in_features, *hidden], hidden, strict=False)
        layers = [nn.Sequential(nn.Linear(n, 2 * m), nn.GLU()) for n, m in pairs]
        return nn.Sequential(*layers, nn.Linear(hidden[-1], out_features))

    return make


def make_policy(cfg: MySettings, observations: Space, actions: Space) -> modules.Actor:
    encoder = assembly.build_encoder(cfg, observations)
    return modules.SquashedGaussianActor(encoder, actions, backbone=gated(cfg.hidden))


@assembly.recipe(MySettings, policy=make_policy)
def main(cfg: MySettings) -> None:
    observations, actions = assembly.env_spaces(cfg)
    actor = make_policy(cfg, observations, actions)
    encoder = assembly.build_critic_encoder(cfg, actor.encoder, observations)
    slots = {"backbone": gated(cfg.hidden), "head": Pinball(cfg.quantiles)}
    critics = modules.CriticEnsemble(encoder, actions, **slots)
    learner = assembly.build_learner(cfg, objectives.SACLoss(actor, critics, **cfg.loss_options()))
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    with assembly.open_run(cfg) as run:
        run.track(policy=actor, collector=collector, learner=learner, replay=replay)
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            learner.train(replay, run.updates_due)
            run.report()
        run.finish()


if __name__ == "__main__":
    main()
