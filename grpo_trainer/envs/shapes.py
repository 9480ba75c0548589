"""Counting the shapes of one colour in a drawn picture: a task that a 256M vision model learns in minutes on a CPU."""

import random
from collections.abc import Sequence

from grpo_trainer.data.tables import LazyList
from grpo_trainer.envs.base import Environment
from grpo_trainer.wire.images import as_url
from grpo_trainer.wire.problems import Problem

COLOURS = ("red", "blue", "green")
MOST_WANTED, MOST_OTHERS = 5, 3
CELLS, CELL_PIXELS = 4, 96
TRAINING, HELD_OUT = 4000, 100


class Shapes(Environment):
    """How many circles or squares of one colour a picture has, among a few others. Each count is equally common."""

    graders = ("last_number",)

    def train_problems(self) -> Sequence[Problem]:
        return LazyList(drawn_problem, range(HELD_OUT, HELD_OUT + TRAINING))

    def eval_problems(self) -> Sequence[Problem]:
        return LazyList(drawn_problem, range(HELD_OUT))


def drawn_problem(number: int) -> Problem:
    """The same for the same number, so that accuracies compare."""
    from PIL import Image, ImageDraw

    rng, count = random.Random(number), 1 + number % MOST_WANTED
    wanted, *others = rng.sample(COLOURS, len(COLOURS))
    kind, colours = rng.choice(("circle", "square")), [wanted] * count
    colours += rng.choices(others, k=rng.randint(0, MOST_OTHERS))
    picture = Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        size = rng.randint(CELL_PIXELS // 2, CELL_PIXELS - 24)
        x, y = (at * CELL_PIXELS + rng.randint(6, CELL_PIXELS - size - 6) for at in divmod(cell, CELLS))
        (pen.ellipse if kind == "circle" else pen.rectangle)((x, y, x + size, y + size), fill=colour)
    return Problem(f"How many {wanted} {kind}s are there?", str(count), images=[as_url(picture)])
