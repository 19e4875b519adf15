"""When a vector environment resets a copy, and where it puts that episode's last observation."""

import warnings
from collections.abc import Mapping

from gymnasium.vector import AutoresetMode, VectorEnv

from trl_components.errors import InputError


class Autoreset:
    """The declared mode. Without one it is NEXT_STEP, until info has a last observation."""

    def __init__(self, env: VectorEnv) -> None:
        # Vector environments of one class can share one metadata dict, so the attribute is first.
        declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.is_declared = declared is not None
        self.mode = AutoresetMode(declared or AutoresetMode.NEXT_STEP)

    def note(self, info: Mapping[str, object]) -> AutoresetMode:
        """The mode of the step that gave `info`."""
        if not self.is_declared and final_key(info):
            self.mode = AutoresetMode.SAME_STEP
        return self.mode


def final_key(info: Mapping[str, object]) -> str | None:
    return next((x for x in ("final_obs", "final_observation") if info.get(x) is not None), None)


def unknown_mode() -> InputError:
    return InputError(
        "The step after an episode's end paid a reward or ended another, so it was probably no "
        "reset. Set the environment's metadata['autoreset_mode']: SAME_STEP if it resets in the "
        "step that ends an episode, or NEXT_STEP if it spends the following step on that."
    )


def warn_of_lost_observation() -> None:
    warnings.warn(
        "The environment resets itself and gives no final_obs. The observation before stands in "
        "for a truncated episode's last one, so that step's target is approximate.",
        stacklevel=1,
    )
