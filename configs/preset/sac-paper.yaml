# @package _global_
# The learning rate of Haarnoja et al. 2018, for a million steps of MuJoCo.
total_steps: 1000000
warmup_steps: 5000
lr: 0.0003
eval: {every: 10000}
checkpoint: {every: 100000}
