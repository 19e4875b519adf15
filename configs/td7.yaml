# As published. The embeddings take the place of tau, unit_norm and the choice of backbone and head.
defaults: [td3, _self_]

warmup_steps: 25000
lr: 0.0003
critic_activation: elu  # activation is the actor's
target_delay: 250       # updates between copies to the targets
replay: {prioritized: true, alpha: 0.4, beta: 0.0, beta_updates: null}
control: {every: 5000, episodes: 3}
