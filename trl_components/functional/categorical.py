"""Categorical distributions of returns (Bellemare et al. 2017)."""

import torch
from torch import Tensor


def project_categorical(
    atoms: Tensor, probabilities: Tensor, support: Tensor, *, even: bool = True
) -> Tensor:
    """Project masses `probabilities` at `atoms`, both [..., M], onto a rising `support` [N].

    Each mass is split between the atom at or below it and the next one up, by its distance. The
    top atom counts as the upper neighbour, so a mass that lands on an atom is no special case.
    `even` says that the support is evenly spaced, which saves a search.
    """
    last = len(support) - 1
    if even:
        position = ((atoms - support[0]) / ((support[-1] - support[0]) / last)).clamp(0, last)
        lower = position.nan_to_num(0).floor().clamp(max=last - 1)  # NaN stays in the masses.
        index, share = lower.long(), position - lower
    else:
        index = (torch.bucketize(atoms, support) - 1).clamp(0, last - 1)
        share = ((atoms - support[index]) / support.diff()[index]).clamp(0, 1)
    upper_mass = probabilities * share
    index = index.expand_as(upper_mass)
    result = upper_mass.new_zeros(*upper_mass.shape[:-1], last + 1)
    return result.scatter_add(-1, index, probabilities - upper_mass).scatter_add(
        -1, index + 1, upper_mass
    )
