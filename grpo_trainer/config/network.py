"""The groups of flags that say where a role listens, and where its peers are."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from grpo_trainer.config.checks import in_range, is_port, is_url, require
from grpo_trainer.config.options import Options
from grpo_trainer.net.ports import LOOPBACK
from grpo_trainer.net.token import token_demanded_on

SERVER_PORT = 9001
API_PORT = 8000
ROUTER_PORT = 9000
DATA_PORT = 8001
REWARD_PORT = 8002


@dataclass(frozen=True, kw_only=True)
class ListenOptions(Options):
    host: str = LOOPBACK
    """The address to listen on. Off loopback, callers need the token in GRPO_TOKEN or GRPO_TOKEN_FILE."""
    port: int
    trusted_network: bool = False
    """Ask for no token off loopback."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_port(self, "port")

    @property
    def demanded_token(self) -> str | None:
        """The token that callers must send, if any."""
        return token_demanded_on(self.host, self.trusted_network)


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    vllm_port: int = SERVER_PORT
    """The port of grpo-serve on this host."""
    vllm_urls: tuple[str, ...] = ()
    """In its place: the URL of each server, on any host."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_port(self, "vllm_port")
        for url in self.server_urls:
            is_url("vllm_urls", url)
        require(
            len(set(self.server_urls)) == len(self.server_urls),
            "--vllm-urls names a server twice",
            "remove one",
            code="flag_repeated",
        )

    @property
    def server_urls(self) -> list[str]:
        urls = [url.rstrip("/").removesuffix("/v1") for each in self.vllm_urls for url in each.split(",")]
        return urls or [f"http://{LOOPBACK}:{self.vllm_port}"]

    @property
    def server_hosts(self) -> list[str]:
        return [urlsplit(url).hostname or "" for url in self.server_urls]


@dataclass(frozen=True, kw_only=True)
class PeerOptions(ServerOptions):
    atropos_url: str = f"http://{LOOPBACK}:{API_PORT}"
    """The rollout API."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_url("atropos_url", self.atropos_url)


@dataclass(frozen=True, kw_only=True)
class RoutingOptions(Options):
    request_timeout: float = 600.0
    """Of several servers: seconds after which a request is sent to another. Allow for a pause."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "request_timeout", low=1, high=86_400)
