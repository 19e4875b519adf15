"""A policy of one's own that ignores the action mask is stopped at its first illegal move."""

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule

from tests.odd_envs import Board
from trl_components.collectors import GymCollector, evaluate
from trl_components.errors import InputError
from trl_components.runs.policy import Policy
from trl_components.runs.saving import interface_of

pytestmark = pytest.mark.parametrize("place", ["observation", "info"])
ILLEGAL = r"illegal action 3, where action_mask allows \[1, 2\]"


def stubborn():
    """It always plays 3, which `Board` forbids at its third step."""
    return TensorDictModule(lambda x: torch.full(x.shape[:1], 3), ["action_mask"], ["action"])


def careful():
    return TensorDictModule(lambda x: x.argmax(-1) + 1, ["action_mask"], ["action"])


@pytest.mark.parametrize("is_vector", [False, True])
def test_in_collection_and_evaluation(place, is_vector):
    def make():
        return gym.vector.SyncVectorEnv([lambda: Board(place)]) if is_vector else Board(place)

    collector = GymCollector(make, stubborn(), frames_per_batch=2)
    assert collector.collect()["action"].tolist() == [[3, 3]]
    with pytest.raises(InputError, match=ILLEGAL):
        collector.collect(1)
    with pytest.raises(InputError, match=ILLEGAL):
        evaluate(make, stubborn(), episodes=1)
    assert evaluate(make, careful(), episodes=2, epsilon=0).mean_return == 8


def test_a_move_that_chance_replaces_is_not_illegal(place):
    assert evaluate(Board(place), stubborn(), episodes=2, epsilon=1).steps == 12


def test_in_a_saved_policy(place):
    actor = stubborn()
    interface = interface_of(actor, GymCollector(Board(place), actor, frames_per_batch=1))
    policy = Policy(actor, 0, interface, lambda: (None, 1.0))

    def act(*masks):
        if place == "info":
            return policy.act([0] * len(masks), action_mask=masks)
        return policy.act([{"turn": 0, "action_mask": mask} for mask in masks])

    assert act([0, 1, 1], [0, 0, 1]).tolist() == [3, 3]
    with pytest.raises(InputError, match=ILLEGAL):
        act([0, 1, 1], [1, 1, 0])
