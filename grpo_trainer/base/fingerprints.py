"""Fingerprints of a user's data and code, which tell a changed file from the same one in another place."""

import hashlib
import re
from pathlib import Path

BUDGET_BYTES = 256 * 2**20
"""The most that is read for one fingerprint. Larger data is known by its size, and by evenly spread samples."""
MOST_FILES = 1024
SAMPLES_A_FILE = 256
_SPLIT = re.compile(r"(train|test|val|valid|validation|eval|dev)\.(jsonl?|ndjson|[ct]sv|parquet)", re.IGNORECASE)
_IMPORT = re.compile(rb"^[ \t]*(?:from +([\w.]+) +)?import +([\w., ]*)", re.MULTILINE)


def fingerprint(path: Path) -> str:
    """Of a file, of a folder of data, or of a Python file with the neighbours that it imports."""
    if path.is_dir():
        folder, files = path, _data_files(path)
    else:
        folder, files = path.parent, _with_imports(path) if path.suffix == ".py" else [path]
    digest = hashlib.sha256(str(len(files)).encode())
    for file in (read := files[:MOST_FILES]):
        name = "" if file == path else str(file.relative_to(folder))
        digest.update(f"{name!a} {file.stat().st_size} {_sampled(file, BUDGET_BYTES // len(read))}".encode())
    return digest.hexdigest()


def _sampled(path: Path, budget_bytes: int) -> str:
    digest, size, block = hashlib.sha256(), path.stat().st_size, budget_bytes // SAMPLES_A_FILE
    spread = [part * (size - block) // (SAMPLES_A_FILE - 1) for part in range(SAMPLES_A_FILE)]
    with open(path, "rb") as file:
        for start in spread if size > budget_bytes else range(0, size, block):
            file.seek(start)
            digest.update(file.read(block))
    return digest.hexdigest()


def _data_files(folder: Path) -> list[Path]:
    """The files that are named for a split, beside which a whole project may lie; without any, all but the hidden."""
    if splits := [each for each in folder.iterdir() if _SPLIT.fullmatch(each.name)]:
        return sorted(filter(Path.is_file, splits))
    shown = (each for each in folder.rglob("*") if not any(part[0] == "." for part in each.relative_to(folder).parts))
    return sorted(filter(Path.is_file, shown))


def _with_imports(script: Path) -> list[Path]:
    files = [script]
    for file in files:  # It grows.
        for package, names in _IMPORT.findall(file.read_bytes()):
            folder = file.parent if package.startswith(b".") else script.parent
            for name in (b"", *re.findall(rb"[\w.]+", names)):
                module = folder.joinpath(*(package + b"." + name).decode().split("."))
                found = (Path(f"{module}.py"), module / "__init__.py") if module != script.parent else ()
                files += [each for each in found if each not in files and each.is_file()]
    return files
