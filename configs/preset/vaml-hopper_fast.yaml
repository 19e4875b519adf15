# @package _global_
# Hopper on a CPU, with the actor and critics of `sac preset=fast`.
defaults: [sac-fast, _self_]

env: {id: Hopper-v5}
total_steps: 30000
warmup_steps: 1000
updates_per_step: 5
tau: 0.01
lr_schedule: {kind: constant, final: 0.0}
alpha: {init: 0.01}
replay: {n_step: 1, recent: 1.0, recent_draws: 0.0}
eval: {every: 2500}
checkpoint: {every: 5000}
model:
  hidden: [128, 128, 128]
  members: 5
  elites: 3
  likelihood_steps: 2000
  # Normalised values have small gradients, which this term must not drown.
  # With model.loss=likelihood, set it back to 1.
  reward_weight: 0.01
rollout: {per_step: 100, real_share: 0.2}
