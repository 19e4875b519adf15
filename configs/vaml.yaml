defaults: [sac, _self_]

total_steps: 5000
batch_size: 128
updates_per_step: 5
# The actor and the critics are a small XQC.
hidden: [128, 128, 128]
policy_delay: 2
tau: 0.01
unit_norm: true
normalize_rewards: bounded
min_log_std: -10.0
actor: {backbone: batch_norm}
critic: {backbone: batch_norm, head: categorical, atoms: 51}
alpha: {init: 0.01, entropy_multiplier: 0.5, loss: linear}
eval: {every: 500}
log: {every: 250}
checkpoint: {every: 2500}
distractors: 0          # observation dimensions to add that have nothing to do with the task
model:
  loss: vagram          # vagram, first_order, weighted_nll, mean_gradient or likelihood
  likelihood_steps: 2000  # train by likelihood until this step, while the critics know little
  critics: both         # whose gradients count: both, online or target
  clip_quantile: 0.95   # gradients are limited to this quantile of their norms
  reward_weight: auto   # of the reward's term; auto: 0.01 for a value-aware loss under normalize_rewards, else 1
  likelihood_weight: 0.0  # of an added plain likelihood
  weight_floor: 0.01    # for weighted_nll
  head: gaussian        # mixture, gaussian or deterministic
  components: 10        # for mixture
  hidden: [128, 128, 128]
  members: 5            # models in the ensemble
  elites: 3             # the best of them, which make the rollouts
  termination: auto     # a known rule or else learned; or never, learned or module:function
  fit_every: 250        # steps between fits
  batch_size: 256
  patience: 5           # a fit ends after this many epochs without a gain
  max_epochs: 100       # or after this many in all
rollout:
  per_step: 100         # rollouts for each real step
  length: 1             # steps in one rollout
  final_length: null    # the length rises to this
  length_steps: [0, 0]  # between these two steps
  keep_steps: 1000      # real steps for which imagined ones are kept
  real_share: 0.8       # of each batch; 1 is model-free SAC
  ramp_steps: 0         # the model's share rises from zero over this many steps
optim:
  model: {name: Adam, lr: null, clip: null, kwargs: {}}
