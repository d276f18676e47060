import pytest
import torch

from maskrl.training.optimizer import Adam
from tests.toys import Pick, trainer


@pytest.mark.parametrize("fused", [True, False])
def test_clipping_and_adam_equal_pytorchs(fused):
    network = trainer(Pick).policy._model.network
    ours, theirs = Adam(network, fused), torch.nn.Parameter(network.weights.clone())
    optimizer = torch.optim.Adam([theirs], lr=0.01, eps=1e-5)
    generator = torch.Generator().manual_seed(0)
    for size in (10, 1e-3, 1, 1e-6):
        theirs.grad = size * torch.randn(len(theirs), generator=generator)
        network.gradients.copy_(theirs.grad)
        norm = torch.nn.utils.clip_grad_norm_([theirs], 0.5).item()
        optimizer.step()
        assert ours.step(0.01, 0.5) == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(network.weights, theirs.data)
        assert not network.gradients.any()
