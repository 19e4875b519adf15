# @package _global_
# The batch and the loss of Yarats et al. 2022, for a GPU.
batch_size: 256
saturation_penalty: 0.0
