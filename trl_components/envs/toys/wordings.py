"""Ways to ask for an object in `LanguageReach`. A language model wrote them."""

from collections.abc import Mapping
from typing import NamedTuple


class Wordings(NamedTuple):
    sentences: tuple[str, ...]
    """Each has a place for the colour, and then one for the shape."""
    names: Mapping[str, tuple[str, ...]]


_PLAIN = {name: (name,) for name in ("red", "green", "blue", "circle", "square")}
_TRAINED = (
    "reach the {} {}",
    "go to the {} {}",
    "touch the {} {}",
    "move to the {} {}",
    "find the {} {}",
    "please get to the {} {}",
    "the {} {} is your goal",
    "walk over to the {} {} now",
)
_HELD_OUT = (
    "head for the {} {}",
    "approach that {} {}",
    "i want you at the {} {}",
    "a {} {} awaits you",
    "steer until you hit the {} {}",
    "make contact with the {} {} quickly",
)
WORDINGS = {
    "plain": Wordings(_TRAINED[:1], _PLAIN),
    "varied": Wordings(
        _TRAINED,
        {
            "red": ("red", "crimson", "ruby"),
            "green": ("green", "emerald", "lime"),
            "blue": ("blue", "navy", "azure"),
            "circle": ("circle", "disc", "ball"),
            "square": ("square", "box", "block"),
        },
    ),
    "new_sentences": Wordings(_HELD_OUT, _PLAIN),
    "new_names": Wordings(
        _HELD_OUT,
        {
            "red": ("scarlet", "reddish", "cherry coloured"),
            "green": ("greenish", "grass coloured", "jade"),
            "blue": ("bluish", "sky coloured", "cobalt"),
            "circle": ("round thing", "circular shape", "sphere"),
            "square": ("cube", "rectangle", "squarish shape"),
        },
    ),
}
