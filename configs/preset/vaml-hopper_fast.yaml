# @package _global_
# Hopper on a CPU, with a smaller actor than the defaults, and batches that are mostly imagined.
env: {id: Hopper-v5}
total_steps: 30000
actor: {hidden: [128, 128]}
critic: {hidden: [128, 128, 128]}
rollout: {real_share: 0.2}
eval: {every: 2500}
checkpoint: {every: 5000}
