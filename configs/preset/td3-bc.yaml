# @package _global_
# TD3+BC (Fujimoto and Gu 2021): offline training on data.source.
total_steps: 0
lr: 0.0003
normalize: true
bc_weight: 0.4
data: {updates: 1000000}
