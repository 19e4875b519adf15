# @package _global_
# A small XQC, tuned for score per CPU second.
warmup_steps: 2500
batch_size: 128
updates_per_step: 2
policy_delay: 2
tau: 0.02
lr_schedule: {kind: linear, final: 0.1}
unit_norm: true
normalize_rewards: bounded
min_log_std: -10.0
replay: {n_step: 3, recent: 0.2, recent_draws: 0.4}
actor: {hidden: [128, 128], backbone: batch_norm}
critic: {hidden: [128, 128, 128], backbone: batch_norm, head: categorical, atoms: 51}
alpha: {init: 0.05, entropy_multiplier: 0.5, loss: linear}
