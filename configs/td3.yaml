defaults: [actor_critic, her, _self_]

policy_delay: 2
her: {strategy: none}
# Noise is in shares of half the action range.
exploration_noise: 0.1  # added while collecting; with [least, most], each episode draws its own
policy_noise: 0.2       # added to the target's action
noise_clip: 0.5         # the limit of that noise
actor_value: first      # the actor climbs the first critic, or the min or mean of all
saturation_penalty: 0.0 # the weight of the actor's squared outputs before tanh, in its loss
