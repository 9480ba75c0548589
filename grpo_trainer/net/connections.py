"""How many connections a role may hold open."""

import resource

OPEN_FILES = 65_536
MOST_REQUESTS = 1024


def raise_open_files_limit() -> None:
    """Many systems start a program with a limit of 1,024, and let it ask for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def most_requests() -> int:
    """How many to have in flight to the servers. Through a router in the same process, each takes three descriptors."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, MOST_REQUESTS)
