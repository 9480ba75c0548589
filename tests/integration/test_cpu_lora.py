"""Our products for vLLM's adapters on a CPU, against one token at a time."""

import pytest
import torch


@pytest.mark.slow  # It imports vLLM.
@pytest.mark.parametrize("adapters", [[7, 7, 7, 7], [7, 9, 7, 9], [0, 9, 7, 0], [0, 0, 0, 0]])
def test_each_token_gets_its_own_adapter_or_none(adapters):
    from vllm.lora.layers import LoRAMapping

    from vllm_patching.cpu_lora import PlainPunicaWrapper

    slots, widths = [7, 9], (6, 2, 2)
    wrapper = PlainPunicaWrapper(16, 16, "cpu")
    wrapper.update_metadata(LoRAMapping(tuple(adapters), tuple(adapters), is_prefill=True), slots, len(slots), 300)
    a, b = [torch.randn(2, 1, 4, 5) for _ in widths], [torch.randn(2, 1, each, 4) for each in widths]
    inputs, outputs = torch.randn(4, 5), torch.randn(4, sum(widths))
    expected = outputs.clone()
    for token, adapter in enumerate(adapters):
        if adapter:
            at = slots.index(adapter), 0
            expected[token] += 0.5 * torch.cat(
                [up[at] @ down[at] @ inputs[token] for down, up in zip(a, b, strict=True)]
            )
    wrapper.add_lora_linear(outputs, inputs, a, b, 0.5, widths)
    torch.testing.assert_close(outputs, expected)
