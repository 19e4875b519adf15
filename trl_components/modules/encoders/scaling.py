"""Fixed scalings of an observation's entries, as a layer that can be exported."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.protocols import Scaling
from trl_components.rounding import is_blurred
from trl_components.spaces import Key


class FixedScalings(nn.Module):
    """Applies each entry's scalings in turn, and passes other entries on."""

    def __init__(self, scalings: Mapping[Key, Sequence[Scaling]]) -> None:
        super().__init__()
        self.in_keys = [key for key, steps in scalings.items() for _ in steps]
        self.steps = nn.ModuleList(_Step(x) for steps in scalings.values() for x in steps)
        for key, steps in scalings.items():
            if any(is_blurred(_on_host(x.mean), _on_host(x.std)) for x in steps):
                raise InputError(
                    f"The raw entry {key!r} is so large that float32 would lose its small "
                    "differences. Subtract an offset inside the normaliser."
                )

    def forward(self, entries: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        scaled = dict(entries)
        for key, step in zip(self.in_keys, self.steps, strict=True):
            if key in scaled:
                scaled[key] = step(scaled[key])
        return scaled

    def undone(self, entries: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Entries that `forward` takes to these, as far as they lie within its bounds."""
        raw = dict(entries)
        for key, step in zip(self.in_keys[::-1], list(self.steps)[::-1], strict=True):
            if key in raw:
                raw[key] = raw[key] * step.std + step.mean  # type: ignore[operator]
        return raw


def _on_host(values: np.ndarray | Tensor | float) -> np.ndarray:
    return torch.as_tensor(values).numpy(force=True)


class _Step(nn.Module):
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        for name, value in scaling._asdict().items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float32).clone())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).maximum(self.low).minimum(self.high)
