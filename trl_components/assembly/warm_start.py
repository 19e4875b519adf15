"""Starting SAC or TD3 from the weights of an earlier run."""

import re
from typing import Any

from trl_components.errors import InputError
from trl_components.runs import load_policy
from trl_components.runs.files import load_tree
from trl_components.runs.folder import RunFolder
from trl_components.spaces import observation_entries


def same_spaces(first: tuple[Any, Any], second: tuple[Any, Any]) -> bool:
    """Whether one network serves both (observation, action) pairs. Observed bounds may differ."""

    def layout(space: Any) -> list[tuple]:
        entries = observation_entries(space)
        return [(entry.key, entry.kind == "text" or entry.space.shape) for entry in entries]

    return layout(first[0]) == layout(second[0]) and first[1] == second[1]


def warm_start(run_dir: str, loss: Any) -> None:
    """Load the run's policy, and the critics and temperature of its newest checkpoint."""
    earlier, actor = load_policy(run_dir).actor, loss.actor_network
    theirs, ours = ((net.encoder.observation_space, net.action_space) for net in (earlier, actor))
    if not same_spaces(theirs, ours):
        raise InputError(
            f"init_from={run_dir} was trained on other spaces. It observes {theirs[0]} and acts in "
            f"{theirs[1]}, and this environment has {ours[0]} and {ours[1]}."
        )
    checkpoints = sorted(RunFolder(run_dir).checkpoints.glob("step-*.safetensors"))
    if not checkpoints:
        raise InputError(f"init_from={run_dir} has no checkpoint to take the critics from.")
    stored = load_tree(checkpoints[-1])["parts"]["learner"]["loss"]
    stored = {re.sub(r"^(main\.)+", "", name): value for name, value in stored.items()}
    prefix = "qvalue_network."
    critics = {
        name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)
    }
    try:
        loss.qvalue_network.load_state_dict(critics)
        actor.load_state_dict(earlier.state_dict())
    except RuntimeError as error:
        raise InputError(
            f"init_from={run_dir} has other networks. Use its recipe, and its hidden, critic, "
            f"normalize and trunk settings. {str(error).splitlines()[1].strip()}"
        ) from error
    if getattr(loss, "log_alpha", None) is not None and loss.log_alpha.requires_grad:
        loss.log_alpha.data.copy_(stored["log_alpha"])
    if actor.encoder.vocabulary is not None:
        actor.encoder.vocabulary.load_state_dict(earlier.encoder.vocabulary.state_dict())
