# @package _global_
# SAC's plain networks, with MBPO's ensemble and rollouts.
warmup_steps: 250
batch_size: 256
updates_per_step: 10
hidden: [128, 128]
policy_delay: 1
tau: 0.005
unit_norm: false
normalize_rewards: none
min_log_std: -20.0
actor: {backbone: plain}
critic: {backbone: plain, head: scalar, atoms: 101}
alpha: {init: 1.0, entropy_multiplier: 1.0, loss: log}
model: {hidden: [64, 64, 64], members: 7, elites: 5, likelihood_steps: 500}
rollout: {per_step: 400, real_share: 0.05}
