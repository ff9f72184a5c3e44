import torch
from transformers.activations import ACT2FN

from hecopipe.model.gelu import TanhGelu


def test_it_has_the_values_and_gradients_of_transformers_own():
    inputs = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, -1e4, 0, 1e4, 1e9])])
    results = []
    for gelu, each in ((TanhGelu(), inputs), (ACT2FN["gelu_new"], inputs.double())):
        outputs = gelu(each := each.clone().requires_grad_())
        outputs.sum().backward()
        results.append((outputs.float(), each.grad.float()))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)
