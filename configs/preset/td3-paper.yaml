# @package _global_
# The learning rate and long warm-up of the TD3 authors' code, for a million steps of MuJoCo.
total_steps: 1000000
warmup_steps: 25000
lr: 0.0003
eval: {every: 10000}
checkpoint: {every: 100000}
