# @package _global_
defaults: [vaml-plain, _self_]

env: {id: InvertedPendulum-v5}
total_steps: 10000
warmup_steps: 500
hidden: [64, 64]
batch_size: 128
eval: {every: 1000}
model: {likelihood_steps: 1000, max_epochs: 20}
rollout: {per_step: 100}
