"""On real vLLM, any process may be killed at any point of an update, and the cost is only time."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest

from grpo_trainer.wire.transfers import UPDATE_PATH
from grpo_trainer.wire.weights import WEIGHTS_PATH
from tests.support.chaos import Hold, assert_whole, role_of, steps_done, vllm_processes
from tests.support.models import gap, load
from tests.support.roles import UnstartedServer, read_metrics, running
from tests.support.training import BRIDGES, ENVIRONMENTS, SAMPLING, SMALL_STEPS

NOTICED_WITHIN_SECONDS = 30
PROMPT = [1, 2, 3]


class Place(NamedTuple):
    """A point in a step, by the call that the trainer is about to make."""

    route: str
    under_way: bool
    """True if the kill comes once the call has been made, while the front end waits for the core."""
    state: str
    """The server's, at the kill."""


PLACES = {
    "idle": Place("/acknowledge", False, "serving"),
    "generating": Place("/publish", True, "serving"),  # At staleness 0, this call lets the environment sample.
    "pausing": Place(f"{WEIGHTS_PATH}/pause", True, "paused"),
    "broadcasting": Place(UPDATE_PATH, True, "paused"),
    "written": Place(f"{WEIGHTS_PATH}/publish", False, "paused"),
    "resuming": Place(f"{WEIGHTS_PATH}/publish", True, "paused"),
    "loading an adapter": Place(f"{WEIGHTS_PATH}/adapter", True, "serving"),
    "adapter staged": Place(f"{WEIGHTS_PATH}/publish", False, "serving"),
    "switching adapters": Place(f"{WEIGHTS_PATH}/publish", True, "serving"),
    "probing": Place(f"{WEIGHTS_PATH}/score", True, "serving"),
}
KILLS = {
    "single-copy": {
        "core": ["pausing", "written", "probing", "idle"],
        "front end": ["written", "generating"],
        "trainer": ["written", "pausing", "resuming", "probing"],
    },
    "broadcast": {
        "core": ["broadcasting", "resuming", "pausing", "generating"],
        "front end": ["broadcasting", "probing"],
        "trainer": ["broadcasting", "written", "pausing", "generating"],
    },
    "lora-auto": {
        "core": ["loading an adapter", "switching adapters", "probing", "generating"],
        "front end": ["loading an adapter", "idle"],
        "trainer": ["loading an adapter", "adapter staged", "switching adapters", "probing"],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KILLS)
def test_a_run_on_vllm_outlives_ten_kills(start, model_folder, tmp_path, kind):
    steps, folder, hold = 45, tmp_path / "run", Hold(tmp_path)
    server = UnstartedServer(model_folder("llama"), "vllm")
    flags = {"model": server.model, "engine": "vllm", "vllm_port": server.port, "grader_workers": 1}
    flags |= {"training_steps": steps, "checkpoint_interval": 2, "max_staleness": 0, "max_restarts": 20}
    flags |= SAMPLING | SMALL_STEPS | BRIDGES[kind]
    hold.release(until="/register")  # A trainer registers once the server has its weights, and before any step.
    launcher = start("grpo-run", "--env", f"{ENVIRONMENTS}:Noisy", env=hold.variables, **flags)
    launcher.until(hold.reached)
    earlier = load(server.model)

    def compare_with(checkpoint):
        """The server must hold this checkpoint, which must differ from the last one compared."""
        nonlocal earlier
        [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=16, ignore_eos=True)
        model = load(checkpoint)
        own, moved = (gap(each, PROMPT, ids, logprobs) for each in (model, earlier))
        print(f"  {checkpoint.name}: gap {own:.1e}, and {moved:.1e} to the checkpoint before", flush=True)
        assert own < 1e-3 < moved
        earlier = model

    def kill(victim, place):
        """Returns how long grpo-run took to notice."""
        hold.run_to(place.route, launcher)
        front_end, trainer = role_of(launcher, "serve"), role_of(launcher, "train")
        [core] = vllm_processes(front_end, "EngineCore")
        if place.under_way:
            core.suspend()
            hold.release(until="/register")
            time.sleep(1)
        launcher.until(lambda: server.get(WEIGHTS_PATH)["state"] == place.state)
        restarts, killed_at = launcher.output.count("Restarting"), time.monotonic()
        {"core": core, "front end": front_end, "trainer": trainer}[victim].kill()
        with suppress(psutil.NoSuchProcess):
            core.resume()
        hold.release(until="/register")
        launcher.until(lambda: launcher.output.count("Restarting") > restarts)
        noticed = time.monotonic() - killed_at
        launcher.until(hold.reached)
        assert running([front_end, core, trainer]) == ([front_end, core] if victim == "trainer" else [])
        return noticed

    for victim, place in [(victim, place) for victim, places in KILLS[kind].items() for place in places]:
        for _ in range(3):
            hold.run_to("/acknowledge", launcher)
        finished = steps_done(folder)
        noticed = kill(victim, PLACES[place])
        print(f"{kind}: {victim} killed while {place}, after step {finished}; noticed in {noticed:.1f} s", flush=True)
        assert noticed < NOTICED_WITHIN_SECONDS
        # A trainer that loses its server saves. One that is killed goes back to its last checkpoint.
        assert steps_done(folder) >= (finished - finished % 2 if victim == "trainer" else finished)
        launcher.until(lambda: re.search(rf"resumed from \S*step_{steps_done(folder)};", launcher.output))
        compare_with(next(folder.glob(f"*step_{steps_done(folder)}")))

    hold.run_to("/finish", launcher)
    compare_with(next(folder.glob(f"*step_{steps}")))
    hold.release()
    launcher.succeeds()
    assert_whole(folder, steps)
    assert launcher.output.count("Restarting") == 10
    assert max(each["policy/logprob_gap_max"] for each in read_metrics(folder)[0]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "paused"), [("Worker", False), ("Worker", True), ("EngineCore", True)])
def test_a_server_by_hand_ends_with_any_of_its_processes(start, model_folder, victim, paused):
    server = start("grpo-serve", model=model_folder("qwen2"), engine="vllm", tensor_parallel_size=2).ready()
    front_end = psutil.Process(server.process.pid)
    family, process = front_end.children(recursive=True), vllm_processes(front_end, victim)[-1]
    server.post(f"{WEIGHTS_PATH}/attach", {"attempt": "a"})
    with ThreadPoolExecutor() as pool:
        if paused:
            server.post(f"{WEIGHTS_PATH}/pause", {"attempt": "a"})
            process.suspend()
            pool.submit(server.request, "POST", f"{WEIGHTS_PATH}/sentinels", {"attempt": "a"})
            time.sleep(1)
        killed_at = time.monotonic()
        process.kill()
        assert server.wait(NOTICED_WITHIN_SECONDS) == 75
    print(f"{victim} killed; grpo-serve ended after {time.monotonic() - killed_at:.1f} s")
    assert "grpo-serve: error: vLLM's engine core or one of its workers has died" in server.output
    psutil.wait_procs(family, timeout=NOTICED_WITHIN_SECONDS)
    assert not running(family)


@pytest.mark.slow
def test_a_vllm_server_that_is_told_to_stop_reports_no_death(start, model_folder):
    server = start("grpo-serve", model=model_folder("qwen2"), engine="vllm").ready()
    server.process.terminate()
    server.succeeds()
    assert "has died" not in server.output
