# @package _global_
# Tuned on Breakout, for 100,000 steps.
env: {id: MinAtar/Breakout-v1, num_envs: 4}
hidden: [64]
total_steps: 100000
warmup_steps: 2000
round_steps: 20
updates_per_step: 0.5
batch_size: 64
lr: 0.001
gamma: 0.95
replay: {n_step: 3, beta: 0.4, unit_weight: largest, beta_updates: 50000}
atoms: 21
v_min: 0.0
v_max: 5.0
target_period: 250
eval: {every: 10000, episodes: 30}
