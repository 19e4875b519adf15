# @package _global_
# For Fetch's manipulation tasks: small batch-norm critics over the returns of a sparse reward.
env: {id: FetchPush-v4}
total_steps: 150000
warmup_steps: 2500
batch_size: 256
policy_delay: 2
tau: 0.01
unit_norm: true
min_log_std: -10.0
actor: {hidden: [128, 128], backbone: batch_norm}
critic: {hidden: [128, 128, 128], backbone: batch_norm, head: categorical, atoms: 51, v_min: -21.0, v_max: 1.0}
alpha: {init: 0.01, loss: linear}
eval: {every: 10000, episodes: 50}
