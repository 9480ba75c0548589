"""Ways to spoil a checkpoint."""

import json

from safetensors.torch import load_file, save_file


def flip_bit(path, at=None, bit=0):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1 << bit
    path.write_bytes(content)


def as_first_release(folder):
    """Make it one of format 1, which has no checksums."""
    (folder / "SHA256SUMS").unlink()
    sized = [*folder.glob("*.safetensors"), *folder.glob("training_state/*")]
    sizes = {str(each.relative_to(folder)): each.stat().st_size for each in sized}
    about = json.loads((folder / "grpo_trainer.json").read_text()) | {"format_version": 1, "file_sizes": sizes}
    (folder / "grpo_trainer.json").write_text(json.dumps(about, indent=2))


def set_number(folder, ending, value):
    """Set the first number of the first tensor whose name has this ending. Its file keeps its size."""
    for path in sorted(folder.rglob("*.safetensors")):
        content = path.read_bytes()
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        if name := next((each for each in tensors if each.endswith(ending)), None):
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            tensors[name].view(-1)[0] = value
            return save_file(tensors, path, header.get("__metadata__"))
    raise AssertionError(f"No tensor's name ends in {ending}.")
