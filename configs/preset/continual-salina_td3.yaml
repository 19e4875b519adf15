# @package _global_
# The TD3 that SaLinA's continual benchmark fine-tunes (Gaya et al. 2023).
algorithm: td3
policy_delay: 1
actor_value: min
critic: {loss: l1}
