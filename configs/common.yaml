# Settings that every recipe has. Steps are environment steps, over all environments and processes.
preset: null            # a named set of settings, which any that you give override
env:
  id: Pendulum-v1       # a Gymnasium id, module:Name-v0, or module:Class; with data.source, the default is none
  kwargs: {}            # for gymnasium.make
  wrappers: []          # each is module:Name, or {name: module:Name, kwargs: {...}}
  num_envs: 1           # in each process
  subprocesses: false   # one process for each environment
  native_vector: false  # use the environment's own vector implementation
  single_instance: false  # only one may be open, so evaluation takes turns with training
  action_bounds: null   # for actions that have none: b for -b to b, or [low, high]
  action_repeat: 1      # steps of the environment for each action, which count as one
  pixels: false         # observe what it renders, in place of its state; auto: unless it gives an image
  pixel_size: 84        # the height and width of that picture
  frames: 1             # stack this many of the latest frames of each image
seed: 0                 # of the networks, the environments and the draws from replay
total_steps: 100000     # warm-up included; 0 trains offline, on data.source
max_seconds: null       # also stop after this much wall time
warmup_steps: 1000      # random actions and no updates
round_steps: 10         # steps that a process collects between bursts of updates
updates_per_step: 1.0   # gradient updates for each step after the warm-up
batch_size: 256         # rows in one update
hidden: [256, 256]      # the widths of the hidden layers
activation: relu        # relu, silu, elu, gelu, tanh, mish or leaky_relu
lr: 0.001               # for each optimiser that has no rate of its own
lr_schedule:
  kind: constant        # constant, linear or cosine
  updates: null         # the rate falls until this update; null: the last of the planned run
  warmup_updates: 0     # it first rises over this many
  final: 0.0            # the share of the rate that is left at the end
  own_steps: false      # each optimiser counts only the updates at which it steps, so a delayed one falls later
  optimizers: all       # or those that follow the schedule, such as [actor]
gamma: 0.99             # the discount
normalize: false        # standardise vector observations by running statistics
normalize_rewards: none # std: divide by the deviation of returns; bounded: also keep them within the critic's support
trunk: auto             # for images: auto, data_efficient, canonical, canonical_padded, drqv2, grid or symbols
images:
  entries: auto         # to read as images beside arrays of bytes; auto: with a trunk and no such array, all with 2 axes or more
  channels: auto        # where colours and stacked frames are: first, last, or the number of axes after the width
  neck: null            # each network follows the trunk by a linear layer of this width, LayerNorm and tanh
  model: null           # a pretrained model as the trunk, such as timm/resnet18.a1_in1k, or its folder
  fine_tune: false      # train that model too
text:
  key: instruction      # the entry that holds token ids; a string is found under any name
  model: null           # read strings with a pretrained model, such as sentence-transformers/all-MiniLM-L6-v2, or its folder
  float_ids: false      # take that entry for ids even if it holds floats
  max_length: 32        # words in one instruction
  max_words: 256        # distinct words
replay:
  capacity: 1000000     # in each process
  device: null          # null: the learner's
  memmap: false         # keep it in memory-mapped files in the run folder
  n_step: 1             # rewards that are summed before bootstrapping
  recent: 1.0           # only this share of the stored steps, the newest, get n-step returns
  recent_draws: 0.0     # the share of each batch that is drawn among those alone
  prioritized: false    # draw rows by their TD error
  alpha: 0.5            # the exponent of priorities
  beta: 1.0             # the exponent of importance weights; below 1, rare outcomes count for too much
  beta_updates: 100000  # a lower beta rises to 1 over this many updates; null: it stays
  unit_weight: mean     # scale a batch's importance weights so that their mean is 1, or the largest
memory:
  cell: null            # gru: the networks remember their episode
  size: 128             # the width of the cell's state
  window: 16            # steps in a row to learn from; a batch has batch_size / window windows
  burn_in: 16           # steps before those, which only fill the state
data:
  source: null          # logged data: a Minari dataset, an .npz or HDF5 file, or a run folder
  filter_key: null      # of a file of robomimic's, read only the demos that mask/KEY lists
  updates: 0            # updates on it before the first environment step
  share: 0.5            # of each later batch
  limit_is_terminal: auto  # whether episodes that are saved as terminal at the time limit really ended; auto: refuse such data
  rescale_actions: auto # map its actions onto the environment's bounds; auto: refuse those that seem to be in other units
device: auto            # auto, cpu, cuda or cuda:N
act_device: null        # null: the learner's
threads: null           # null: one for each core, up to 4, or 16 for large networks
compile: auto           # true, false, or auto: when the run is long enough to repay it
precision: float32      # bfloat16: for the products of large inner layers; auto: where that is known to be faster
cuda_graphs: false      # record each round, and acting, as CUDA graphs
rank_timeout: 600       # seconds that a process under torchrun waits for the others
run_dir: null           # null: a new folder under runs/
resume: false           # continue the run in run_dir, if there is one
eval:
  every: 5000           # 0: only at the end
  episodes: 10          # in each evaluation
  env:                  # null: as in training
    {id: null, kwargs: {}, wrappers: null, num_envs: null, subprocesses: null, native_vector: null, single_instance: null}
  max_steps: 30000      # an episode is cut here
  stop_return: null     # stop at the first evaluation with this return
  stop_success: null    # or with this success rate
checkpoint:
  every: 25000          # 0: only at the end, and on a signal
  keep: 2               # the newest checkpoints to keep
  policy_every: 0       # steps between snapshots of the policy, which are all kept
log:
  every: 1000           # steps between rows of metrics.csv
  logger: null          # tensorboard, wandb or mlflow
  project: trl-components  # for wandb and mlflow
