"""Measuring and limiting memory. This is all that the tests of memory do differently on a GPU and on a CPU."""

import gc
import resource
from contextlib import contextmanager
from itertools import accumulate

import psutil
import torch


@contextmanager
def capped(device, room_bytes):
    """Let this process allocate only so much more. Beyond it, the real allocator fails."""
    _free_unused()
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + room_bytes) / total, device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
    else:
        usual = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room_bytes, usual[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, usual)


def peak_bytes(device, work):
    """The most that the tensors made by `work` hold at once."""
    _free_unused()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())))


def server_bytes(device, server):
    """What a server holds. On a GPU it is all that this process does not, as a container may hide who holds what."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free - torch.cuda.memory_reserved(device)
    return psutil.Process(server.process.pid).memory_info().rss


def _free_unused():
    gc.collect()
    torch.cuda.empty_cache()
