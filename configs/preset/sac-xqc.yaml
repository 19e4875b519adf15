# @package _global_
# XQC as its authors' code has it (Palenicek et al. 2025).
total_steps: 1000000
warmup_steps: 5000
updates_per_step: 2
policy_delay: 3
gamma: 0.995
lr: 0.0003
lr_schedule: {kind: linear, updates: 2000000, final: 0.1, own_steps: true}
unit_norm: true
normalize_rewards: std
min_log_std: -10.0
actor: {hidden: [256, 256, 256, 256], backbone: batch_norm}
critic: {hidden: [512, 512, 512, 512], backbone: batch_norm, head: categorical, v_min: -5.0, v_max: 5.0}
alpha: {init: 0.01, entropy_multiplier: 0.5, loss: linear}
eval: {every: 10000}
