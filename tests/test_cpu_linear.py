import pytest
import torch
from torch.nn.functional import linear

from grpo_trainer.models import cpu_linear as kernels


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("shape", [(1,), (8,), (2, 24), (3, 67)])
@pytest.mark.parametrize("trained", [True, False])
def test_each_kernel_gives_torchs_values_and_gradients_and_sees_a_write(onednn, shape, trained, monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: onednn)
    torch.manual_seed(0)
    inputs, bias = torch.randn(*shape, 400, requires_grad=True), torch.randn(384, requires_grad=True)
    weight = torch.randn(500, 200)[100:484].requires_grad_(trained)  # A view, as a fused tensor's parts are.
    wanted = [inputs, bias, *[weight] * trained]

    def results(function):
        with torch.no_grad():
            served = function(inputs[..., ::2], weight, bias)
        outputs = function(inputs[..., ::2], weight, bias)
        losses = outputs.sum(), outputs.sin().mean()  # The first one's gradient has no memory of its own.
        return served, outputs, [torch.autograd.grad(each, wanted, retain_graph=True) for each in losses]

    for _ in range(2):
        torch.testing.assert_close(results(kernels.cpu_linear), results(linear), rtol=1e-4, atol=1e-4)
        weight.data.mul_(-0.5)
