# Offline, on data.source. With total_steps, training then goes on in the environment.
defaults: [actor_critic, _self_]

total_steps: 0
warmup_steps: 0
lr: 0.0003
normalize: true
target_delay: 1
data: {updates: 100000}
expectile: 0.7          # of Q over the data's actions, which V learns; 0.5 is their mean
beta: 3.0               # an action counts exp(beta x advantage) times; 0 is behaviour cloning
max_weight: 100.0       # but at most this many
min_log_std: -5.0       # the least log deviation of the actor's Gaussian
optim:
  value: {name: Adam, lr: null, clip: null, kwargs: {}}
