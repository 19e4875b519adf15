# @package _global_
# The weights that Li et al. 2022 searched on Frostbite. For Pong, Boxing, Private Eye and Freeway
# they used auxiliary.coefficient=0.01.
defaults: [rainbow-atari100k, _self_]

env: {id: ALE/Frostbite-v5}
auxiliary: {future: 1.054, reward: 2.280, byol: 0.250, autoencoder: 0.953, rotation: 0.591}
