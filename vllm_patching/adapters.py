"""How an adapter of ours is named to vLLM, in its front end and in its workers."""

from pathlib import Path

from vllm.lora.request import LoRARequest


def lora_request(number: int, folder: Path) -> LoRARequest:
    """The name and the path key vLLM's prefix cache, so each adapter has its own."""
    return LoRARequest(f"grpo-adapter-{number}", number, str(folder))
