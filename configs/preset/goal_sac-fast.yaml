# @package _global_
# The fast preset of sac, with hindsight.
defaults: [sac-fast, _self_]
