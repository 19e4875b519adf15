# Settings that SAC and TD3 share.
defaults: [common, auxiliary, _self_]

images: {neck: auto}    # 50 from 36 pixels a side, or that of the run that this one resumes or starts from
init_from: null         # a run folder to take the networks from
tau: 0.005              # how far targets move at each of their updates
policy_delay: 1         # update the actor at every n-th update
target_delay: null      # null: policy_delay
reward_scale: 1.0       # multiplies rewards in the TD target
bc_weight: 0.0          # the weight of imitating the actions of data.source
unit_norm: false        # keep each unit's incoming weights at a norm of 1
actor:
  inputs: auto          # the observation's entries to read, or all; auto: all but the groups critic and privileged_state
  hidden: null          # null: hidden
  backbone: plain       # plain, batch_norm or residual
critic:
  inputs: auto          # auto: all
  hidden: null          # as for the actor
  backbone: plain
  members: 2            # the number of critics
  layer_norm: false     # after each hidden layer of a plain backbone
  loss: l2              # l2, l1 or smooth_l1 (Huber), for a scalar head
  head: scalar          # scalar, categorical or quantile
  atoms: 101            # the outputs of a categorical or quantile head
  v_min: auto           # the ends of a categorical head's support; auto: it moves out as the targets need
  v_max: auto
control:
  every: 0              # steps between control rollouts; 0: none
  episodes: 5           # in each control rollout
  keep: best            # with control rollouts, return the best policy or the last
  charge: false         # count their steps against total_steps
optim:                  # name is a class of torch.optim; clip limits the gradient norm
  actor: {name: Adam, lr: null, clip: null, kwargs: {}}
  critic: {name: Adam, lr: null, clip: null, kwargs: {}}
