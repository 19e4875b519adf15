# @package _global_
env: {id: MiniGrid-GoToDoor-5x5-v0, num_envs: 8}
hidden: [128, 64]
total_steps: 80000
warmup_steps: 4000
round_steps: 40
updates_per_step: 0.25
lr: 0.001
gamma: 0.9
replay: {n_step: 1, beta: 0.4, unit_weight: largest, beta_updates: 25000}
atoms: 21
v_min: 0.0
v_max: 1.0
target_period: 100
eval: {every: 10000, episodes: 50}
