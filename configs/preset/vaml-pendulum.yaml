# @package _global_
# A short run with small networks, for comparing model losses.
defaults: [vaml-plain, _self_]

total_steps: 2000
hidden: [64, 64]
batch_size: 128
eval: {every: 250}
model: {hidden: [32, 32], members: 3, elites: 3, max_epochs: 50}
rollout: {per_step: 100}
