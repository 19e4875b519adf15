"""mjlab's tasks, by their ids."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, MJLabEnv

from trl_components.envs.actions import with_actions
from trl_components.errors import InputError, import_extra, suggest


def make_task(task: str, finds_bounds: bool, *, device: str, **kwargs: Any) -> EnvBase:
    """`kwargs` go to TorchRL's `MJLabEnv`."""
    import_extra("mjlab.tasks", f"mjlab/{task}", "mjlab")
    from mjlab.tasks import registry

    if task not in (known := registry.list_tasks()):
        raise InputError(f"mjlab has no task {task!r}.{suggest(task, known)} It has {known}.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a page of tables.
        env = MJLabEnv(task, device=device, **kwargs)
    if not finds_bounds:
        return env
    limit = getattr(registry.load_rl_cfg(task), "clip_actions", None)
    limit = limit or _action_limits(env._env).tolist()
    return with_actions(env, [np.negative(limit).tolist(), limit], repeat=1)


def _action_limits(env: Any) -> np.ndarray:
    """A joint's position may go as far each way as its farther limit. Other actions reach 1."""
    from mjlab.envs.mdp.actions import JointPositionAction

    found, manager = [], env.action_manager
    for term in map(manager.get_term, manager.active_terms):
        limits = torch.ones(term.action_dim)
        if isinstance(term, JointPositionAction):
            ends = env.scene[term.cfg.entity_name].data.joint_pos_limits[:, term.target_ids]
            reach = ((ends.movedim(-1, 0) - term.offset) / term.scale).abs().amax(0)[0].cpu()
            limits = reach.where(reach.isfinite() & (reach > 0), limits)
        found.append(limits)
    return torch.cat(found).numpy()
