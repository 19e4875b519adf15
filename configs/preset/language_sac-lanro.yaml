# @package _global_
# For lanro-gym's reach tasks: small batch-norm critics over the returns of -1 for each step.
env: {id: PandaNLReach2HI-v0}
total_steps: 100000
warmup_steps: 4000
normalize: true
updates_per_step: 0.5
gamma: 0.95
policy_delay: 2
tau: 0.01
unit_norm: true
min_log_std: -10.0
actor: {backbone: batch_norm}
critic: {hidden: [128, 128, 128], backbone: batch_norm, head: categorical, atoms: 51, v_min: -21.0, v_max: 1.0}
alpha: {target_entropy: 0.0, loss: linear}
hindsight: {success_reward: 0.0}
eval: {every: 20000}
