# @package _global_
# MinAtar's own network and exploration, with fewer and larger updates.
env: {id: MinAtar/Breakout-v1, num_envs: 4}
hidden: [128]
total_steps: 500000
warmup_steps: 5000
round_steps: 40
updates_per_step: 0.25
batch_size: 64
lr: 0.0005
target_period: 250
epsilon: {end: 0.1, steps: 100000}
eval: {every: 50000, episodes: 30}
