defaults: [actor_critic, _self_]

target_delay: 1         # move the targets at every n-th update
subset_size: null       # the target's minimum is over this many random critics; null: all
min_log_std: -20.0      # the least log deviation of the actor's Gaussian
hold_noise: 1           # while collecting, keep the Gaussian's noise for up to this many steps
alpha:
  init: 1.0             # the temperature at the start
  fixed: false          # keep it there
  target_entropy: auto  # auto: the sum of the next two
  entropy_multiplier: 1.0   # minus this, for each continuous number of an action
  choice_entropy: 0.2   # this share of the largest entropy that its discrete choices allow
  loss: log             # log or linear: the factor in the temperature's loss
optim:
  alpha: {name: Adam, lr: null, clip: null, kwargs: {}}
