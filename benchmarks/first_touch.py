"""A wrapper for lanro-gym's reach tasks with hindsight instructions, under which guessing fails.

The task ends at a wrong touch in only a quarter of its episodes. In the rest, a policy can ignore
the instruction and touch each object in turn.
"""

import gymnasium as gym


class FirstTouch(gym.Wrapper):
    """Ends every episode at the first touch of a wrong object."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        result = super().reset(seed=seed, options=options)
        self.get_wrapper_attr("task").ep_hindsight_instruction = True
        return result
