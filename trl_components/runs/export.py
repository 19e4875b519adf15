"""A policy as a file that runs without this library: a `torch.export` program, or ONNX."""

import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trl_components.errors import RunError, import_extra
from trl_components.modules.actors import act
from trl_components.runs.formats import atomic
from trl_components.runs.policy import Policy
from trl_components.runs.trials import trial_rows
from trl_components.spaces import ACTION_MASK, Key

_TRIAL_ROWS = 64


class _Positional(nn.Module):
    def __init__(self, policy: Policy, keys: list[Key]) -> None:
        super().__init__()
        self.actor, self._keys = policy.actor, keys

    def forward(self, *entries: Tensor) -> Tensor:
        return act(self.actor, dict(zip(self._keys, entries, strict=True)), explore=False)


def export_policy(policy: Policy, path: str | Path) -> list[str]:
    """Write the deterministic policy, for any batch size. Returns a line on each of its inputs.

    A name that ends in .onnx gives ONNX, which is first checked against onnxruntime. Any other
    gives a `torch.export` program.
    """
    path = Path(path).expanduser()
    entries = [entry for entry in policy.entries if entry.key in (*policy.in_keys, ACTION_MASK)]
    names = [entry.key if isinstance(entry.key, str) else ".".join(entry.key) for entry in entries]
    module = _Positional(policy, [entry.key for entry in entries]).eval()
    rows = trial_rows(entries, _TRIAL_ROWS, policy.vocabulary.max_length)
    trials = tuple(map(torch.from_numpy, rows.values()))
    examples, batch = tuple(each[:2].clone() for each in trials), torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in examples),)
    program, content = torch.export.export(module, examples, dynamic_shapes=shapes), io.BytesIO()
    if path.suffix.lower() == ".onnx":
        content.write(_as_onnx(program, dict(zip(names, trials, strict=True)), module(*trials)))
    else:
        torch.export.save(program, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_bytes(content.getvalue())
    return [
        f"{name}: {str(example.dtype).removeprefix('torch.')} {['batch', *example.shape[1:]]}"
        for name, example in zip(names, examples, strict=True)
    ]


def _as_onnx(
    program: torch.export.ExportedProgram, inputs: dict[str, Tensor], expected: Tensor
) -> bytes:
    import_extra("onnxscript", "Export to ONNX", "onnx")
    runtime = import_extra("onnxruntime", "Export to ONNX", "onnx")
    names = {"input_names": list(inputs), "output_names": ["action"]}
    converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    content = converted.model_proto.SerializeToString()  # type: ignore[union-attr]
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (actions,) = session.run(None, {name: rows.numpy() for name, rows in inputs.items()})
    # Rounding may turn a tie between two discrete actions, so a few rows may differ.
    if np.isclose(actions, expected.numpy(), rtol=1e-3, atol=1e-3, equal_nan=True).mean() < 0.95:
        raise RunError("onnxruntime does not act as this policy does, so no file was written.")
    return content
