"""Finding out which of a batch's tensors a loss computes with."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trl_components.tensordicts import Path


class Reads(TorchFunctionMode):
    """Inside, `paths` gathers those of `tensors` that are the input of an operation."""

    def __init__(self, tensors: Mapping[Path, Tensor]) -> None:
        super().__init__()
        self._paths = {id(tensor): path for path, tensor in tensors.items()}
        self.paths: set[Path] = set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(x, Tensor) for x in tree_leaves(result)):  # Not for a shape or a device.
            given = map(id, tree_leaves((args, kwargs)))
            self.paths.update(self._paths[x] for x in given if x in self._paths)
        return result
