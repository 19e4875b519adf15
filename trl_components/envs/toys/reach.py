"""A small task with instructions."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from trl_components.envs.toys.wordings import WORDINGS
from trl_components.errors import check_choice

_COLOURS = {"red": (220, 50, 47), "green": (60, 160, 70), "blue": (38, 110, 210)}
_SHAPES = ("circle", "square")
_KINDS = list(itertools.product(_COLOURS, _SHAPES))
_DISTANCE, _REACH, _SPEED = 0.7, 0.2, 0.25


class LanguageReach(gym.Env):
    """Move a point to the object that the instruction names.

    Touching any object ends the episode. The named one pays 1, and all else pays 0, so an agent
    that ignores the words succeeds only by chance. For a wrong object,
    `info["hindsight_instruction"]` names it.

    Args:
        blank: give an empty instruction, as a control.
        wordings: "plain" always says "reach the red circle". "varied" draws among eight sentences,
            and three names for each colour and shape. "new_sentences" has six other sentences with
            the plain names, and "new_names" has those with names that no other set uses.
        objects: how many there are, from 2 to 6. No two are alike.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(
        self,
        blank: bool = False,
        render_mode: str | None = None,
        wordings: str = "plain",
        objects: int = 3,
    ) -> None:
        check_choice("wordings", wordings, WORDINGS)
        check_choice("objects", objects, range(2, len(_KINDS) + 1))
        self._wordings, self._objects = WORDINGS[wordings], int(objects)
        self._blank, self.render_mode = blank, render_mode
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        # The point's position, then each object's offset from it, its colour and its shape.
        size = 2 + self._objects * (2 + len(_COLOURS) + len(_SHAPES))
        text = spaces.Text(64, min_length=0, charset="abcdefghijklmnopqrstuvwxyz ")
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-2, 2, (size,), np.float32), instruction=text
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        random, count = self.np_random, self._objects
        slack = 1.5 / count
        angles = 2 * np.pi * np.arange(count) / count + random.uniform(-slack, slack, count)
        self._places = _DISTANCE * np.stack([np.cos(angles), np.sin(angles)], 1)
        self._kinds = random.choice(len(_KINDS), count, replace=False)
        colours, shapes = np.divmod(self._kinds, len(_SHAPES))
        self._looks = np.hstack([np.eye(len(_COLOURS))[colours], np.eye(len(_SHAPES))[shapes]])
        self._target = random.integers(count)
        self._point = random.uniform(-0.1, 0.1, 2)
        # Last, so that a seed gives the same task in any wording.
        self._sentence, self._name = (
            random.choice(self._wordings.sentences),
            random.integers(3, size=2),
        )
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._point = (self._point + _SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        distances = np.linalg.norm(self._places - self._point, axis=1)
        nearest, touched = distances.argmin(), bool(distances.min() < _REACH)
        info: dict[str, Any] = {"is_success": touched and bool(nearest == self._target)}
        if touched and not info["is_success"]:
            info["hindsight_instruction"] = self._instruction(nearest)
        return self._observation(), float(info["is_success"]), touched, False, info

    def _instruction(self, index: Any) -> str:
        options = (self._wordings.names[word] for word in _KINDS[self._kinds[index]])
        names = (each[x % len(each)] for each, x in zip(options, self._name, strict=True))
        return "" if self._blank else str(self._sentence).format(*names)

    def _observation(self) -> dict[str, Any]:
        objects = np.hstack([self._places - self._point, self._looks])
        state = np.concatenate([self._point, objects.ravel()], dtype=np.float32)
        return {"observation": state, "instruction": self._instruction(self._target)}

    def render(self) -> Any:
        grid = np.stack(np.meshgrid(np.linspace(-1, 1, 160), np.linspace(1, -1, 160)), -1)
        picture = np.full((160, 160, 3), 245, np.uint8)
        for place, kind in zip(self._places, self._kinds, strict=True):
            colour, shape = _KINDS[kind]
            norm = np.linalg.norm(grid - place, 2 if shape == "circle" else np.inf, axis=-1)
            picture[norm < 0.15] = _COLOURS[colour]
        picture[np.linalg.norm(grid - self._point, axis=-1) < 0.05] = 0
        return picture
