# @package _global_
# Kostrikov et al. 2021, for locomotion. They also set reward_scale for each dataset.
normalize: false
lr_schedule: {kind: cosine, optimizers: [actor]}
data: {updates: 1000000}
