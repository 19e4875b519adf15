# Hindsight experience replay.
her:
  strategy: future      # future, final, episode or none
  probability: 0.8      # the share of a batch that gets a new goal
  ends_on_success: auto # for environments without compute_terminated
  info_keys: []         # entries of info for compute_reward, beyond those it reads at the first step
  keep_reward_difference: false  # keep what step pays beyond compute_reward, such as a crash's cost
  moving_share: 0.0     # the share of a batch to fill with steps whose episode ends at another achieved goal
