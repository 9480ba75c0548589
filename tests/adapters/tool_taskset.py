"""A taskset of verifiers with a server of tools. An episode earns 1 for each result that it got."""

import verifiers.v1 as vf

__all__ = ["ToolTaskset"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, a: int, b: int) -> str:
        """Add."""
        return f"It makes {a + b}"


class ToolTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def results(self, trace: vf.Trace) -> float:
        return len(trace.tool_messages)


class ToolTaskset(vf.Taskset[ToolTask, vf.TasksetConfig]):
    def load(self):
        return [ToolTask(vf.TaskData(prompt="Add 2 and 40."), self.config.task)]

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Tools.run()
