defaults: [common, auxiliary, her, _self_]

env: {id: CartPole-v1}
total_steps: 60000
batch_size: 128
lr: 0.0003
updates_per_step: 0.5
replay: {capacity: 100000}
her: {strategy: none}
init_from: null         # a run folder to take the network from
double: true            # the online network picks the next action, and the target network values it
dueling: false          # learn a state's value and each action's advantage
loss: l2                # l2, l1 or smooth_l1 (Huber)
target_period: 100      # updates between copies to the target network
epsilon:                # the chance of a random action while collecting
  start: auto           # auto: 1, or the end for a network that init_from or data.updates has trained
  end: 0.05
  steps: 10000          # it falls linearly over this many, counted from the first
clip_rewards: auto      # to [-1, 1]; auto: on Atari
life_loss_terminal: true  # on Atari, a lost life ends a training episode
eval_epsilon: 0.0       # the chance of a random action in evaluation
optim:
  critic: {name: Adam, lr: null, clip: 10.0, kwargs: {}}
