# @package _global_
# Networks and rollouts of the size used by MBPO (Janner et al. 2019).
defaults: [vaml-plain, _self_]

env: {id: HalfCheetah-v5}
total_steps: 400000
warmup_steps: 5000
updates_per_step: 20
hidden: [256, 256]
lr: 0.0003
eval: {every: 5000}
log: {every: 1000}
checkpoint: {every: 25000}
model: {hidden: [200, 200, 200, 200], likelihood_steps: 6000}
optim: {model: {lr: 0.001}}
