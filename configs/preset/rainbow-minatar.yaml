# @package _global_
env: {id: MinAtar/Breakout-v1, num_envs: 4}
hidden: [64]
total_steps: 100000
warmup_steps: 2000
round_steps: 20
updates_per_step: 0.25
batch_size: 32
lr: 0.001
replay: {n_step: 5, beta_updates: 25000}
atoms: 51
v_min: -10.0
v_max: 10.0
target_period: 250
eval: {every: 20000, episodes: 30}
