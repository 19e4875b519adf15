import pytest
import torch
from gymnasium.spaces import Discrete
from torchrl.data import Categorical

from tests import tensor_envs
from tests.helpers import box
from trl_components.collectors.probes import HeldOutValues
from trl_components.modules import RainbowNetwork


def test_held_out_states_come_from_a_torchrl_batch_that_does_not_divide_their_number():
    class Choosing(tensor_envs.Native):
        def _step(self, tensordict):
            return super()._step(tensordict.copy().set("action", tensordict["action"][:, None]))

    env = Choosing(6)
    env.action_spec = Categorical(2, (6,))
    network = RainbowNetwork(box(2), Discrete(2), hidden=[4], v_min=1, v_max=5)
    for parameter in network.parameters():
        torch.nn.init.zeros_(parameter)
    assert HeldOutValues(env, network, seed=0, states=10)()["eval_q"] == pytest.approx(3)
