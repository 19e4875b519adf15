"""A policy as a file that runs without this library: a `torch.export` program, or ONNX."""

import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trl_components.actions.masks import is_mask
from trl_components.actions.space import ActionSpace
from trl_components.collectors.acting.recurrence import carried_keys
from trl_components.errors import InputError, RunError, import_extra
from trl_components.modules.actors import act
from trl_components.modules.encoders.images import SYMBOLS, ImageEncoder
from trl_components.modules.encoders.scaling import FixedScalings
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.formats import atomic
from trl_components.runs.policies.policy import Policy
from trl_components.runs.policies.trials import trial_rows
from trl_components.spaces import IS_INIT, Key
from trl_components.tensordicts import nested, path_of

_TRIAL_ROWS = 64


class _Positional(nn.Module):
    """It takes the entries and then any state. It gives the action and then the next state."""

    def __init__(self, policy: Policy, keys: list[Key], scalings: FixedScalings) -> None:
        super().__init__()
        self.policy, self._keys, self._carried = policy, keys, carried_keys(policy)
        self.scalings, self.actions = scalings, ActionSpace(policy.action_space)

    def forward(self, *entries: Tensor) -> Tensor | tuple[Tensor, ...]:
        action, *state = self.stored_form(*entries)
        return (self.actions.to_env(action), *state) if state else self.actions.to_env(action)

    def stored_form(self, *entries: Tensor) -> list[Tensor]:
        inputs = self.scalings(dict(zip([*self._keys, *self._carried], entries, strict=False)))
        if not self._carried:
            return [act(self.policy.actor, inputs, explore=False)]
        inputs[IS_INIT] = entries[0].new_zeros((entries[0].shape[0], 1), dtype=torch.bool)
        outputs = self.policy(
            nested({path_of(key): x for key, x in inputs.items()}, entries[0].shape[:1])
        )
        return [outputs[key] for key in self.policy.out_keys]


def export_policy(policy: Policy, path: str | Path, *, raw: bool = True) -> list[str]:
    """Write the deterministic policy, for any batch size. Returns a line on each of its inputs.

    A name that ends in .onnx gives ONNX, which is first checked against onnxruntime. Any other
    gives a `torch.export` program. A policy with memory also takes its state, which is zero at an
    episode's first step, and returns the next one after the action. A `Dict` or a `Tuple` of
    actions comes as such from a program, and from ONNX as outputs with names like `action.gear`.

    The file takes observations from before the environment's normalisers, and applies those itself.
    With `raw=False` it takes what `policy.act` does.
    """
    path = Path(path).expanduser()
    if any(x.policy.exists() and x.holds(path) for x in map(RunFolder, path.resolve().parents)):
        raise InputError(f"{path} is one of a run's own files. Choose another name.")
    entries = [
        entry for entry in policy.entries if entry.key in policy.in_keys or is_mask(entry.key)
    ]
    carried = carried_keys(policy)
    keys = [*(entry.key for entry in entries), *carried]
    names = [".".join(path_of(key)) for key in keys]
    try:
        scalings = policy.raw_scalings() if raw else FixedScalings({})
    except InputError as error:
        raise InputError(
            f"The file could not take raw observations. {error} Or, for a file that takes what "
            "the outermost wrapper gives, add --as-wrapped, or in Python raw=False."
        ) from None
    module = _Positional(policy, [entry.key for entry in entries], scalings).eval()
    rows = trial_rows(entries, _TRIAL_ROWS, policy.vocabulary)
    for layer in policy.modules():  # MiniGrid's space goes up to 255, and its classes do not.
        if isinstance(layer, ImageEncoder) and layer.trunk == "symbols":
            rows[layer.in_keys[0]] %= SYMBOLS
    trials = tuple(scalings.undone({key: torch.from_numpy(x) for key, x in rows.items()}).values())
    if carried:  # A first step shows the state's shapes.
        trials += tuple(state.clone() for state in module.stored_form(*trials)[1:])
    examples, batch = tuple(each[:2].clone() for each in trials), torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in examples),)
    program, content = torch.export.export(module, examples, dynamic_shapes=shapes), io.BytesIO()
    if path.suffix.lower() == ".onnx":
        parts = [".".join(("action", *part.names)) for part in module.actions.parts]
        outputs = [*parts, *(f"next_{name}" for name in names[len(entries) :])]
        expected = module.stored_form(*trials)[0].reshape(_TRIAL_ROWS, -1)
        inputs = dict(zip(names, trials, strict=True))
        content.write(_as_onnx(program, inputs, outputs, len(parts), expected))
    else:
        torch.export.save(program, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_bytes(content.getvalue())
    return [
        f"{name}: {str(example.dtype).removeprefix('torch.')} {['batch', *example.shape[1:]]}"
        + (", raw: the file normalises it" if key in scalings.in_keys else "")
        for key, name, example in zip(keys, names, examples, strict=True)
    ]


def _as_onnx(
    program: torch.export.ExportedProgram,
    inputs: dict[str, Tensor],
    outputs: list[str],
    parts: int,
    expected: Tensor,
) -> bytes:
    import_extra("onnxscript", "Export to ONNX", "onnx")
    runtime = import_extra("onnxruntime", "Export to ONNX", "onnx")
    names = {"input_names": list(inputs), "output_names": outputs}
    converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    content = converted.model_proto.SerializeToString()  # type: ignore[union-attr]
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = session.run(outputs[:parts], {name: rows.numpy() for name, rows in inputs.items()})
    actions = np.concatenate([part.reshape(len(part), -1) for part in found], 1)
    # Rounding may turn a tie between two discrete actions, so a few rows may differ.
    if np.isclose(actions, expected.numpy(), rtol=1e-3, atol=1e-3, equal_nan=True).mean() < 0.95:
        raise RunError("onnxruntime does not act as this policy does, so no file was written.")
    return content
