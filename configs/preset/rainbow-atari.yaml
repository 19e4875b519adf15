# @package _global_
# Canonical Rainbow (Hessel et al. 2018).
env: {id: ALE/Alien-v5}
trunk: canonical
hidden: [512]
total_steps: 50000000
warmup_steps: 20000
round_steps: 4
updates_per_step: 0.25
batch_size: 32
lr: 0.0000625
replay: {capacity: 1000000, n_step: 3, beta: 0.4, unit_weight: largest, beta_updates: 12495000}
atoms: 51
v_min: -10.0
v_max: 10.0
sigma0: 0.1
target_period: 2000     # 8,000 steps
eval: {every: 250000}
checkpoint: {every: 500000}
log: {every: 10000}
