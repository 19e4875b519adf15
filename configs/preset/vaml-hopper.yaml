# @package _global_
defaults: [vaml-halfcheetah, _self_]

env: {id: Hopper-v5}
total_steps: 125000
rollout: {final_length: 15, length_steps: [20000, 100000]}
