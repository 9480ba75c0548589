"""An environment on Atropos's own BaseEnv, which knows nothing of this project. Run it as a script."""

import asyncio
import json
import sys
import zlib

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig


class StockEnv(BaseEnv):
    sends_logprobs = True
    slow_seconds = 0

    async def setup(self):
        self.count = 0

    async def get_next_item(self):
        self.count += 1
        return self.count

    async def collect_trajectories(self, item):
        """Every other group takes long, and earns 1 more, so that the mean reward shows their share."""
        slow = item % 2
        messages = [{"role": "user", "content": f"{self.config.wandb_name} {item}"}]
        async with self.server.managed_server(tokenizer=self.tokenizer) as managed:
            reply = await managed.chat_completion(messages=messages, n=self.config.group_size, max_tokens=12)
            nodes = managed.get_state()["nodes"]
        await asyncio.sleep(slow * self.slow_seconds)
        group = {
            "tokens": [node.tokens for node in nodes],
            "masks": [node.masked_tokens for node in nodes],
            "scores": [slow + zlib.crc32(choice.message.content.encode()) / 2**40 for choice in reply.choices],
        }
        if self.sends_logprobs:
            group["inference_logprobs"] = [node.logprobs for node in nodes]
        return group, []

    async def evaluate(self):
        pass


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    server = APIServerConfig(api_key="x", server_type="vllm", **given.pop("server"))
    StockEnv.sends_logprobs = given.pop("sends_logprobs", True)
    StockEnv.slow_seconds = given.pop("slow_seconds", 0)
    config = BaseEnvConfig(use_wandb=False, tokenizer_name=server.model_name, **given)
    asyncio.run(StockEnv(config, [server]).env_manager())
