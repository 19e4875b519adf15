# Settings that SAC and TD3 share.
defaults: [common, auxiliary, _self_]

init_from: null         # a run folder to take the networks from
tau: 0.005              # how far targets move at each of their updates
policy_delay: 1         # update the actor at every n-th update
target_delay: null      # null: policy_delay
reward_scale: 1.0
critic:
  members: 2
  layer_norm: false
  loss: l2              # l2, l1 or smooth_l1 (Huber)
control:
  every: 0              # steps between control rollouts; 0: none
  episodes: 5
  keep: best            # with control rollouts, return the best policy or the last
  charge: false         # count their steps against total_steps
optim:                  # name is a class of torch.optim; clip limits the gradient norm
  actor: {name: Adam, lr: null, clip: null, kwargs: {}}
  critic: {name: Adam, lr: null, clip: null, kwargs: {}}
