# Each step is two of the environment's frames.
defaults: [actor_critic, _self_]

env: {id: dm_control/cartpole-swingup-v0, pixels: auto, frames: 3, action_repeat: 2}
trunk: drqv2
images: {neck: 50}
hidden: [1024, 1024]
total_steps: 50000
warmup_steps: 2000
updates_per_step: 0.5
batch_size: 64
lr: 0.0001
tau: 0.01
replay: {capacity: 100000, n_step: 3}
auxiliary: {shift_main: true}
noise:                  # its deviation, in shares of half the action range, while collecting and in the loss
  start: 1.0
  end: 0.1
  steps: 100000         # it falls linearly over this many, counted from the first
noise_clip: 0.3         # the limit of that noise in the loss
saturation_penalty: 0.001  # the weight of the actor's squared outputs before tanh, in its loss
