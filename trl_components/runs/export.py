"""A policy as a `torch.export` program, which runs with torch alone."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_components.runs.files import atomic
from trl_components.runs.policy import Policy


class _Positional(nn.Module):
    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, *entries: Tensor) -> Tensor:
        actor: Any = self.actor
        return actor.choose(dict(zip(actor.in_keys, entries, strict=True)))


def export_policy(policy: Policy, path: Path) -> list[str]:
    """Write the program, for any batch size. Returns a description of each argument."""
    encoder = policy.actor.encoder
    examples = []
    for entry in encoder.entries:
        shape = (encoder.vocabulary.max_length,) if entry.kind == "text" else entry.space.shape
        examples.append(torch.from_numpy(np.zeros((2, *shape), entry.dtype)))
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        _Positional(policy.actor),
        tuple(examples),
        dynamic_shapes=(tuple({0: batch} for _ in examples),),
    )
    with atomic(path) as partial, partial.open("wb") as file:
        torch.export.save(program, file)
    return [
        f"{entry.key}: {str(example.dtype).removeprefix('torch.')} {['batch', *example.shape[1:]]}"
        for entry, example in zip(encoder.entries, examples, strict=True)
    ]
