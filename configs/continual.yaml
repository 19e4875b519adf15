# total_steps, max_seconds and warmup_steps hold for each task. A scenario can change any setting.
defaults: [sac, _self_]

scenario: pendulum      # a name in configs/scenario, or the path of such a file
method: finetune        # finetune, l2, ewc, packnet or scratch
algorithm: sac          # sac or td3
reset_critics: true     # at each new task, with their targets
l2_coefficient: 1.0     # the strength of the pull, for method=l2
ewc_coefficient: 100.0  # and for method=ewc
fisher_states: 500      # states over which ewc estimates the Fisher information
finetune_updates: 20000 # after each prune
# For algorithm=td3.
exploration_noise: 0.1
policy_noise: 0.2
noise_clip: 0.5
actor_value: first
saturation_penalty: 0.0
