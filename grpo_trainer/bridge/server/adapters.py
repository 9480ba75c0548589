"""LoRA adapters. Each is immutable, and stays until the last request that began with it has ended."""

import asyncio
import fcntl
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grpo_trainer.base.model_files import ADAPTER_FILE
from grpo_trainer.bridge.common.checksums import mismatches
from grpo_trainer.bridge.server.worker import Worker, Workers
from grpo_trainer.errors import Unsupported, UserError, listed
from grpo_trainer.wire.transfers import Checksums, FilePart, StageAdapter
from grpo_trainer.wire.weights import WeightVersion

FOLDER_PREFIX = "grpo-adapters-"
POLL_SECONDS = 0.01
LINGER_SECONDS = 0.5
"""An engine may compute a request for one more step after its caller has gone."""


@dataclass(eq=False)
class Adapter:
    """One version of the LoRA adapter, as the server has loaded it."""

    number: int
    folder: Path
    version: WeightVersion | None = None
    holders: int = 1
    """Its requests, and one more while it is staged or current."""


class Adapters:
    """A server's adapters: the current one, a staged one, and those that requests still use."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._numbers = itertools.count(1)
        self._removals: set[asyncio.Task[None]] = set()
        self._current: Adapter | None = None
        self._start: Adapter | None = None
        self.staged: Adapter | None = None

    @contextmanager
    def lease(self) -> Iterator[Adapter | None]:
        """The adapter that the served name means now."""
        if adapter := self._current or self._start:
            adapter.holders += 1
        try:
            yield adapter
        finally:
            self._release(adapter)

    def receive(self, part: FilePart) -> None:
        try:
            with open(self.incoming, "ab" if part.offset else "wb") as file:
                if file.tell() != part.offset:
                    raise UserError(
                        f"The file's next part begins at {file.tell()}, not {part.offset}.", code="request_invalid"
                    )
                file.write(part.content)
        except OSError as error:
            raise UserError(
                f"The server cannot store the file ({error})", "give it a TMPDIR with room", code="write_failed"
            ) from None

    async def stage(self, request: StageAdapter) -> None:
        """Returns once the engine holds every tensor that the trainer summed, and no other."""
        if not self.incoming.exists():
            raise UserError("There is no adapter to load", "send its parts first", code="nothing_to_publish")
        self.unstage()
        number = next(self._numbers)
        adapter = Adapter(number, Path(self._root.name, str(number)))
        try:
            adapter.folder.mkdir()
            self.incoming.rename(adapter.folder / ADAPTER_FILE)
            (adapter.folder / "adapter_config.json").write_text(json.dumps(request.config))
            await self._workers.call(Worker.add_adapter, number, str(adapter.folder))
            held = await self._workers.until_all(Worker.adapter_checksums, POLL_SECONDS)
            _require_applied(request.checksums, held)
        except BaseException:
            self._release(adapter)
            raise
        self.staged = adapter

    def unstage(self) -> None:
        self._release(self.staged)
        self.staged = None

    def promote(self, version: WeightVersion) -> None:
        if self.staged:
            self.retire()
            self._current, self.staged = self.staged, None
            self._current.version = version

    def keep_as_start(self) -> None:
        """The staged adapter is the server's --model: it is served whenever there is no trainer's."""
        self._start, self.staged = self.staged, None

    def retire(self) -> None:
        """The served name means the server's --model again."""
        self._release(self._current)
        self._current = None

    @cached_property
    def _root(self) -> tempfile.TemporaryDirectory[str]:
        """It stays locked while we live, so the next server can clear away what a killed one left."""
        for folder in Path(tempfile.gettempdir()).glob(f"{FOLDER_PREFIX}*"):
            with suppress(OSError), open(folder / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        root = tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX)
        self._lock = open(Path(root.name, "new"), "w")  # noqa: SIM115 - held until the process ends.
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        Path(root.name, "new").rename(Path(root.name, "lock"))
        return root

    @property
    def incoming(self) -> Path:
        return Path(self._root.name, "incoming")

    def _release(self, adapter: Adapter | None) -> None:
        if adapter:
            adapter.holders -= 1
            if not adapter.holders:
                self._removals.add(task := asyncio.create_task(self._remove(adapter)))
                task.add_done_callback(self._removals.discard)

    async def _remove(self, adapter: Adapter) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        await self._workers.call(Worker.remove_adapter, adapter.number)
        shutil.rmtree(adapter.folder, ignore_errors=True)


def _require_applied(sent: Checksums, held: list[Checksums]) -> None:
    """Refuse an adapter that the engine would not apply as it is, and name the kinds of layer on which it would."""
    wrong = mismatches(sent, held) + [name for name in held[0] if name not in sent]
    if sent and not wrong:
        return
    kinds = {name: name.partition(".lora_")[0].rpartition(".")[2] for name in sent}
    sound = sorted(set(kinds.values()) - {kinds.get(name) for name in wrong})
    ignores_them = bool(sent) and not any(name in held[0] for name in wrong)
    raise (Unsupported if ignores_them else UserError)(
        f"The engine would not apply the adapter's {listed(wrong) or 'tensors'} as sent",
        f"pass --lora-target-modules {' '.join(sound)}, which it does apply" if sound else "",
        code="checksum_differs",
    )
