defaults: [sac, _self_]

env: {id: trl/LanguageReach-v0, num_envs: 8}
total_steps: 40000
round_steps: 40
updates_per_step: 0.25
batch_size: 128
hidden: [128, 128]
gamma: 0.9
tau: 0.02
alpha: {init: 0.01}
replay: {capacity: 300000}
eval: {every: 2000, episodes: 100}
hindsight:
  method: heir          # none, heir (from the environment) or hipss (from a learned model)
  share: 0.25           # the most of a batch that is relabelled
  horizon: 50           # steps that are relabelled before an event
  success_reward: null  # null: what the latest real success paid
  threshold: 0.7        # hipss is used while its held-out sentence accuracy is above this
  fit_every: 400        # steps between fits of hipss
  fit_updates: 20       # in each fit
