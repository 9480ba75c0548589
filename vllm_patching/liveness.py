"""Ends the front end when vLLM's engine core has died. The death of a worker ends the core.

Left to itself, vLLM first waits for every open request. But it never answers a pause or a call to the workers that the
core had taken on, so it would wait for ever.
"""

import threading
from typing import Any

from grpo_trainer.bridge.server.engine import end_server

POLL_SECONDS = 0.1


def end_with_engine(client: Any) -> None:
    """From now on, end this process as soon as the engine stops without having been asked to."""
    shut_down, asked_to_stop = client.shutdown, threading.Event()

    def end_if_dead() -> None:
        if client.errored and not asked_to_stop.is_set():
            end_server("vLLM's engine core or one of its workers has died")

    def shutdown(*arguments: Any, **options: Any) -> None:
        end_if_dead()  # If vLLM has noticed first, it is on its way to an exit with code 0.
        asked_to_stop.set()
        shut_down(*arguments, **options)

    def watch() -> None:
        while not asked_to_stop.wait(POLL_SECONDS):
            end_if_dead()

    client.shutdown = shutdown
    threading.Thread(target=watch, name="engine-watch", daemon=True).start()
