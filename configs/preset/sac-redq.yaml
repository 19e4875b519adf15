# @package _global_
# REDQ (Chen et al. 2021): ten critics and twenty critic updates for each step.
total_steps: 300000
warmup_steps: 5000
lr: 0.0003
updates_per_step: 20
policy_delay: 20
subset_size: 2
critic: {members: 10}
