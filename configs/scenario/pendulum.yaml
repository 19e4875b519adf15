# Three tasks of equal difficulty that conflict with each other.
env: {id: Pendulum-v1}
total_steps: 10000
hidden: [64, 64]
batch_size: 128
lr: 0.002
finetune_updates: 2000
eval: {every: 2500, episodes: 20}
tasks:
  - {name: normal}
  - {name: actions negated, negate_actions: all}
  - {name: velocity negated, negate_observations: [2]}
