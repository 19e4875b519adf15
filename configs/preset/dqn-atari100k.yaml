# @package _global_
# DrQ(eps) (Kostrikov et al. 2021, with the exploration of Agarwal et al. 2021).
env: {id: ALE/Alien-v5}
trunk: canonical
hidden: [512]
total_steps: 100000
warmup_steps: 1600
round_steps: 4
updates_per_step: 1.0
batch_size: 32
lr: 0.0001
optim: {critic: {kwargs: {eps: 0.00015}}}
replay: {capacity: 100000, n_step: 10}
dueling: true
loss: smooth_l1
target_period: 1
epsilon: {end: 0.01, steps: 6600}
eval_epsilon: 0.001
auxiliary: {shift_main: true, intensity: 0.05}
eval: {every: 25000}
