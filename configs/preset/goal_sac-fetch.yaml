# @package _global_
# For Fetch's manipulation tasks: small batch-norm critics over the returns of a sparse reward.
env: {id: FetchPush-v4}
total_steps: 300000
warmup_steps: 10000
updates_per_step: 0.5
batch_size: 128
policy_delay: 2
tau: 0.01
unit_norm: true
min_log_std: -10.0
actor: {hidden: [128, 128], backbone: batch_norm}
critic: {hidden: [128, 128, 128], backbone: batch_norm, head: categorical, atoms: 51, v_min: -21.0, v_max: 1.0}
alpha: {init: 0.01, target_entropy: 0.0, loss: linear}
her: {moving_share: 0.6}
eval: {every: 20000, episodes: 50}
