# @package _global_
# RLPD (Ball et al. 2023): REDQ with LayerNorm, and half of every batch from data.source.
total_steps: 250000
warmup_steps: 5000
lr: 0.0003
updates_per_step: 20
policy_delay: 20
subset_size: 2
critic: {members: 10, layer_norm: true}
alpha: {entropy_multiplier: 0.5, loss: linear}
data: {share: 0.5}
