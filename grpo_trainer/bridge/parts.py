"""How tensor parallelism cuts a tensor, worked out from shapes. Values are always compared afterwards."""

Shape = tuple[int, ...]


def cut_axis(whole: Shape, part: Shape) -> int | None:
    """None for a tensor that every worker holds whole."""
    return next((axis for axis, sizes in enumerate(zip(whole, part, strict=True)) if sizes[0] != sizes[1]), None)


def corner_of_part(whole: Shape, part: Shape, rank: int, workers: int) -> Shape:
    """Where a worker's part begins. Neighbours hold the same KV head if there are few, and a vocabulary ends short."""
    start = [0] * len(whole)
    if (axis := cut_axis(whole, part)) is not None and part[axis]:
        copies, rest = divmod(part[axis] * workers, whole[axis])
        start[axis] = rank // (1 if rest else copies) * part[axis]
        if part[axis] * workers < whole[axis]:
            start[axis] = whole[axis] - part[axis]
    return tuple(start)


def is_part_of(whole: Shape, part: Shape) -> bool:
    if len(whole) != len(part):
        return False
    differing = [(own, full) for own, full in zip(part, whole, strict=True) if own != full]
    return len(differing) <= 1 and all(0 <= own < full for own, full in differing)
