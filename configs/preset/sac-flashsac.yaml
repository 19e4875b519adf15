# @package _global_
# FlashSAC, with its authors' settings for 1,024 copies of a simulator on a GPU.
env: {num_envs: 1024}
total_steps: 50000000
warmup_steps: 100000
updates_per_step: 0.001953125  # two updates for each step of all copies
batch_size: 2048
policy_delay: 2
tau: 0.01
lr: 0.0003
lr_schedule: {kind: cosine, final: 0.5}
unit_norm: true
normalize_rewards: bounded
min_log_std: -10.0
hold_noise: 16
replay: {capacity: 10000000, n_step: 3}
actor: {hidden: [128, 128], backbone: residual}
critic: {hidden: [256, 256], backbone: residual, head: categorical, v_min: -5.0, v_max: 5.0}
alpha: {init: 0.01, entropy_multiplier: 0.478, loss: linear}
eval: {every: 2000000, episodes: 100}
checkpoint: {every: 10000000, keep: 1}
log: {every: 100000}
