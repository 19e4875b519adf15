"""A policy's exploring step, compiled."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_components.collectors.calling import Call
from trl_components.modules import DeterministicActor, ObservationEncoder, SquashedGaussianActor
from trl_components.modules.description import describe_network
from trl_components.spaces import Key
from trl_components.training.compilation import TensorCensus, compile_step, missing_compiler


class CompiledActing:
    """A `GymCollector`'s `wrap_call`. For one observation, torch's overhead is most of the cost.

    It compiles the library's own actors over vectors, on a CPU. Any other policy, and one that has
    been given other layers or a hook, acts as it is.
    """

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._layers = policy, list(policy.modules())
        encoder = policy._modules.get("encoder")
        self._applies = (
            type(policy) in (DeterministicActor, SquashedGaussianActor)
            and type(encoder) is ObservationEncoder
            and all(entry.kind in ("vector", "category") for entry in encoder.entries)
            and not encoder.images
            and all(parameter.is_cpu for parameter in policy.parameters())
            and missing_compiler(torch.device("cpu")) is None
            and describe_network(policy) is not None
        )
        self._census = TensorCensus(policy, (), buffers=True)
        self._compiled: Callable[[list[Tensor]], Tensor] | None = None

    def __call__(self, call: Call) -> Call:
        has_hooks = any(x._forward_hooks or x._forward_pre_hooks for x in self._layers)
        if not self._applies or has_hooks or self._census.has_changed:
            return call

        def compiled(inputs: dict[Key, Tensor]) -> Tensor:
            tensors = list(inputs.values())
            if self._compiled is None:
                keys = list(inputs)
                try:
                    self._compiled = compile_step(
                        lambda each: call(dict(zip(keys, each, strict=True))),
                        tensors,
                        (),
                        threads=1,
                    )
                except Exception:  # The learner meets the same trouble, and says what it is.
                    self._compiled = lambda each: call(dict(zip(keys, each, strict=True)))
            return self._compiled(tensors)

        return compiled
