import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torchrl.modules import ValueOperator

from trl_components.modules.critics import CriticList
from trl_components.modules.redrawing import redraw_layer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
WEIGHT_NORMS = [parametrizations.weight_norm, nn.utils.weight_norm]


@pytest.mark.parametrize("norm", WEIGHT_NORMS)
def test_a_layer_under_a_weight_norm_becomes_what_a_new_one_would_be(norm):
    layer, plain, x = norm(nn.Linear(3, 4)), nn.Linear(3, 4), torch.randn(2, 3)
    places = [p.data_ptr() for p in layer.parameters()]
    for each in (layer, plain):
        torch.manual_seed(1)
        redraw_layer(each)
    torch.testing.assert_close(layer(x), plain(x))
    assert [p.data_ptr() for p in layer.parameters()] == places


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_copies_of_a_critic_under_a_spectral_norm_share_no_weight(norm):
    critic = ValueOperator(norm(nn.Linear(3, 4, bias=False)), ["observation"])
    first, second = (next(x.parameters()) for x in CriticList.replicate(critic, 2, ()).critics)
    assert (first != second).all()
