"""The legal moves at the next state."""

from tensordict import TensorDictBase

from trl_components.actions.choices import Choices
from trl_components.actions.masks import legal_in, masks_in
from trl_components.spaces import ACTION_MASK


def with_legal_moves(batch: TensorDictBase, choices: Choices | None) -> TensorDictBase:
    """`next`. An episode that was cut may end on a mask of zeros, and then keeps the one before."""
    following, before = batch["next"], masks_in(batch)
    legal = None if choices is None else legal_in(choices.actions, following, batch.ndim)
    if choices is None or legal is None or not before:
        return following
    is_kept, following = (choices.counts(legal) > 0).all(-1), following.copy()
    for path, after in masks_in(following).items():
        rows = is_kept.reshape((*is_kept.shape, *[1] * (after.ndim - is_kept.ndim)))
        following.set((ACTION_MASK, *path), after.where(rows, before[path]))
    return following
