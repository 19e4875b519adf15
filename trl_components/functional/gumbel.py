"""Drawing among options by taking a maximum."""

import torch
from torch import Tensor


def with_gumbel_noise(log_chances: Tensor) -> Tensor:
    """Each entry is the largest with its own chance. The noise is finite, so -inf never is."""
    uniform = torch.rand(log_chances.shape, device=log_chances.device)
    return log_chances - uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log().neg().log()
