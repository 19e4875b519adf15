# @package _global_
# Data-efficient Rainbow (van Hasselt et al. 2019).
defaults: [rainbow-atari, _self_]

trunk: data_efficient
hidden: [256]
total_steps: 100000
warmup_steps: 1600
updates_per_step: 1.0
lr: 0.0001
replay: {capacity: 100000, n_step: 20, beta_updates: 98400}
target_period: 2000
eval: {every: 25000}
checkpoint: {every: 25000}
log: {every: 1000}
