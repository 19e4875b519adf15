"""Categorical distributions of returns (Bellemare et al. 2017)."""

from torch import Tensor


def project_categorical(atoms: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Project masses `probabilities` at `atoms`, both [..., M], onto an even `support` [N].

    Each mass is split between the atom at or below it and the next one up, by its distance. The
    top atom counts as the upper neighbour, so a mass that lands on an atom is no special case.
    """
    last = len(support) - 1
    position = ((atoms - support[0]) / ((support[-1] - support[0]) / last)).clamp(0, last)
    lower = position.nan_to_num(0).floor().clamp(max=last - 1)  # NaN stays in the masses.
    upper_mass = probabilities * (position - lower)
    index, result = lower.long(), upper_mass.new_zeros(*upper_mass.shape[:-1], last + 1)
    index = index.expand_as(upper_mass)
    return result.scatter_add(-1, index, probabilities - upper_mass).scatter_add(
        -1, index + 1, upper_mass
    )
