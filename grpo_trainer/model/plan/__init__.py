"""The memory plan: what a run needs, and the settings that make it fit. docs/memory.md is its manual.

`survey` reads a model's shape and the GPUs, and is the only part that imports torch. `needs` counts bytes. `trainer`
chooses the trainer's settings for the room that it has, and `run` divides a GPU between the trainer and the server.
"""
