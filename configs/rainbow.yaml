defaults: [common, auxiliary, her, _self_]

env: {id: CartPole-v1}
total_steps: 50000
batch_size: 64
hidden: [128, 128]      # the last is the width of the noisy streams
lr: 0.0005
updates_per_step: 0.5
replay: {capacity: 100000, n_step: 10, prioritized: true}
her: {strategy: none}
atoms: 151              # the returns that the network gives a probability to
v_min: auto             # the lowest of them; auto: it moves out as the targets need
v_max: auto             # the highest
sigma0: 0.5             # the noisy layers' deviation at the start
target_period: 200      # updates between copies to the target network
clip_rewards: auto      # to [-1, 1]; auto: on Atari
life_loss_terminal: true  # on Atari, a lost life ends a training episode
eval_epsilon: 0.001     # the chance of a random action in evaluation
kaixhin_weights: null   # start from a file of github.com/Kaixhin/Rainbow
optim:
  critic: {name: Adam, lr: null, clip: 10.0, kwargs: {eps: 0.00015}}
