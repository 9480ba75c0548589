"""A taskset of verifiers, whose rewards a random model can earn. It notes what the package makes of each episode."""

import asyncio
import json
import zlib
from itertools import count

import prime_sandboxes
import verifiers.v1 as vf

__all__ = ["NoisyEnv", "NoisyTaskset"]


class NoisyData(vf.TaskData):
    answer: int
    fault: str = ""


class NoisyTask(vf.Task[NoisyData]):
    @vf.reward(weight=1.0)
    async def noise(self, trace: vf.Trace) -> float:
        if self.data.fault == "raises":
            raise KeyError("no such answer")
        if self.data.fault == "hangs":
            await asyncio.sleep(600)
        return zlib.crc32(trace.last_reply.encode()) / 2**32

    @vf.reward(weight=0.25)
    async def number(self, trace: vf.Trace) -> float:
        return self.data.answer


class NoisyConfig(vf.TasksetConfig):
    faults: tuple[str, ...] = ()
    numbers: int = 20
    topic: str = ""
    shows_defaults: bool = False


class NoisyTaskset(vf.Taskset[NoisyTask, NoisyConfig]):
    INFINITE = True

    def load(self):
        for fault in self.config.faults:
            yield NoisyTask(NoisyData(prompt="Fail.", answer=0, fault=fault), self.config.task)
        if self.config.shows_defaults:  # Where a task's own code would be sent. Nothing is called.
            for client in vf.Judge().config, vf.DecisionJudge().config, prime_sandboxes.Config():
                yield NoisyTask(NoisyData(prompt=client.base_url, answer=0), self.config.task)
        for at in count():
            number = at % self.config.numbers
            yield NoisyTask(NoisyData(name=f"task {at}", prompt=f"Say {number}.", answer=number), self.config.task)


class NoisyEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(model="the author's favourite")


class NoisyEnv(vf.Env[NoisyEnvConfig]):
    async def run(self, task, agents):
        await agents.player.run(task)

    async def finalize(self, task, episode):
        [trace] = episode.traces
        with open("traces.jsonl", "a") as file:
            file.write(json.dumps([task.data.prompt, trace.last_reply, trace.reward]) + "\n")
