"""A folder's checksums, in the form that `sha256sum -c SHA256SUMS` reads."""

import hashlib
import re
from multiprocessing.pool import ThreadPool
from pathlib import Path

CHECKSUMS_FILE = "SHA256SUMS"
PARALLEL_FILES = 8
_LINE = re.compile(r"([0-9a-f]{64})  ([^\0\n]+)\n")


def write_checksums(folder: Path, last: str) -> None:
    """List every file in the folder. The one named `last` ends the list, so that a cut list lacks it."""
    names = sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())
    names.sort(key=last.__eq__)
    lines = (f"{checksum}  {name}\n" for name, checksum in _checksums(folder, names).items())
    (folder / CHECKSUMS_FILE).write_text("".join(lines), encoding="utf-8")


def changed_file(folder: Path, last: str) -> str | None:
    """The first listed file that is not as it was written, or the list itself. A missing file raises an OSError."""
    text = (folder / CHECKSUMS_FILE).read_bytes().decode(errors="replace")
    stored = {name: checksum for checksum, name in _LINE.findall(text)}
    if _LINE.sub("", text) or last not in stored:
        return CHECKSUMS_FILE
    return next((name for name, found in _checksums(folder, list(stored)).items() if found != stored[name]), None)


def is_listed(folder: Path, content: bytes) -> bool:
    """True if the folder's list has the checksum of these bytes."""
    return hashlib.sha256(content).hexdigest().encode() in (folder / CHECKSUMS_FILE).read_bytes()


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPool(PARALLEL_FILES) as pool:  # Its threads do not hold up a Ctrl-C.
        return dict(zip(names, pool.map(_checksum, [folder / name for name in names], chunksize=1), strict=True))


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
