# What algorithm=td3 changes in the continual recipe.
policy_delay: 2
target_delay: null
control: {every: 2000}
