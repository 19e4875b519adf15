"""The measures of a run over several tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trl_components.graphs.internals import tree_leaves

Matrix = Sequence[Sequence[float]]
"""P[i][j] is the return on task j after stage i."""


def tensor_bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def measures(returns: Matrix) -> dict[str, float]:
    matrix = np.array(returns)
    forgetting = matrix.diagonal() - matrix[-1]
    return {"final_performance": float(matrix[-1].mean()), "forgetting": float(forgetting.mean())}


def forward_transfer(returns: Matrix, scratch: Matrix, random: Sequence[float]) -> float:
    """The mean over tasks of (P - random) / (scratch - random): 1 is as good as a fresh start.

    It is NaN if training from scratch did no better than random play on some task.
    """
    gained, reference = (np.diagonal(matrix) - np.array(random) for matrix in (returns, scratch))
    return float((gained / reference).mean()) if (reference > 0).all() else float("nan")
