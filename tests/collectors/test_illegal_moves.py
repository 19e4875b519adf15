"""A policy of one's own that ignores the action mask is stopped at its first illegal move."""

import importlib

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule

from tests.helpers import start_process
from tests.odd_envs import Board
from trl_components.collectors import GymCollector, evaluate
from trl_components.errors import InputError
from trl_components.runs.policies.policy import Policy
from trl_components.runs.policies.saving import interface_of
from trl_components.runs.policies.trials import check_trial, record_trial

pytestmark = pytest.mark.parametrize("place", ["observation", "info"])
ILLEGAL = r"illegal action 3, where action_mask allows \[1, 2\]"


def stubborn():
    """It always plays 3, which `Board` forbids at its third step."""
    return TensorDictModule(
        lambda x: torch.full_like(x[:, 0], 3).long(), ["action_mask"], ["action"]
    )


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


def test_made_up_masks_do_not_stop_a_policy_from_being_stored(place):
    collector, actor = GymCollector(Board(place), frames_per_batch=1), stubborn()
    trial = record_trial(actor, collector.entries, collector.action_space, collector.vocabulary)
    assert trial["actions"].tolist() == [3] * 8
    check_trial(trial, actor, collector.action_space, "It")


class Boards(gym.vector.VectorEnv):
    """Two copies in tensors. The second forbids 3 at its third step, and 1 at its fourth."""

    num_envs, single_action_space = 2, gym.spaces.Discrete(3, start=1)

    def __init__(self, place, device="cpu"):
        self.in_info, turn = place == "info", gym.spaces.Box(0, 9, (1,))
        both = gym.spaces.Dict(turn=turn, action_mask=gym.spaces.MultiBinary(3))
        self.single_observation_space = turn if self.in_info else both
        masks = torch.ones(9, 2, 3)
        masks[2, 1, 2] = masks[3, 1, 0] = 0
        self.masks, self.zeros = masks.to(device), torch.zeros(2, device=device)

    def _shown(self):
        turn, mask = self.zeros[:, None] + self.t, {"action_mask": self.masks[self.t]}
        return (turn, mask) if self.in_info else ({"turn": turn, **mask}, {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._shown()

    def step(self, action):
        self.t += 1
        observation, info = self._shown()
        return observation, self.zeros + 1, self.zeros + (self.t == 8), self.zeros, info


def test_among_tensors(place):
    with pytest.raises(InputError, match=ILLEGAL):
        GymCollector(env := Boards(place), stubborn(), frames_per_batch=12).collect()
    assert env.t == 2
    with pytest.raises(InputError, match=ILLEGAL):
        evaluate(Boards(place), stubborn(), episodes=2)
    assert evaluate(Boards(place), careful(), episodes=2).mean_return == 8


def _on_a_device(place):
    pretend, actor = importlib.import_module("tests.pretend"), stubborn()
    actor.register_buffer("where", torch.zeros(1, device="pretend"))
    collector = GymCollector(Boards(place, "pretend"), actor, frames_per_batch=4)
    collector.collect()
    collector.pop_episodes()
    pretend.waits.clear()
    collector.collect(8)
    assert not pretend.waits
    with pytest.raises(InputError, match=ILLEGAL):
        collector.pop_episodes()


def test_a_device_does_not_wait_and_tells_of_the_first_illegal_move_later(place):
    process = start_process(_on_a_device, place)
    process.join(300)
    process.kill()
    assert process.exitcode == 0, "See the captured stderr."
