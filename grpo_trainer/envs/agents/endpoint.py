"""An OpenAI endpoint on loopback. Each episode has a key of its own, by which its calls are recorded.

async with open_endpoint() as endpoint:  # Once.
    async with endpoint.session(policy) as session:  # For each episode.
        reward = await my_agent(session.base_url, session.api_key, session.model)
    episode = policy.episode(reward)
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from grpo_trainer.envs.agents.chat import ChatRequest, Json, as_events, read_request, unfollowed, whole_reply
from grpo_trainer.envs.agents.forks import CAUSES
from grpo_trainer.envs.agents.session import Session
from grpo_trainer.envs.rollout import Policy
from grpo_trainer.envs.sampler import Sampler
from grpo_trainer.errors import Refused
from grpo_trainer.grading.failures import MOST_KINDS, in_brief
from grpo_trainer.net.ports import LOOPBACK, listen
from grpo_trainer.net.routes import JSON, error_body, unreadable
from grpo_trainer.net.server import build_app, json_response, listening
from grpo_trainer.wire.limits import OBSERVATION_BYTES

log = logging.getLogger(__name__)


class Endpoint:
    """Answers the agents of all episodes that are being played."""

    def __init__(self, base_url: str) -> None:
        self.base_url = base_url
        self._sessions: dict[str, Session] = {}
        self._told: set[tuple[str, str]] = set()

    @asynccontextmanager
    async def session(self, policy: Policy) -> AsyncIterator[Session]:
        """A key that lasts for the block, and whose calls `policy` records.

        Raises EpisodeFailed if the block lasts --tool-timeout without a call.
        """
        policy.group.sampler.prompts.require_chats()
        session = Session(policy, self.base_url)
        async with session.running():
            self._sessions[session.api_key] = session
            try:
                yield session
            finally:
                del self._sessions[session.api_key]
        for cause in policy.recorder.forks:
            if self._is_news("fork", cause):
                log.info("a call has started a new sample, as %s (episode/fork/%s)", CAUSES[cause], cause)

    async def handle(self, request: web.Request) -> web.Response:
        """Answer any request."""
        try:
            session, route = self._session_of(request), (request.method, request.path)
            if route == ("POST", "/v1/chat/completions"):
                return await self._chat(request)
            model = {"id": session.model, "object": "model", "created": 0, "owned_by": "grpo-trainer"}
            if route == ("GET", "/v1/models"):
                return json_response(200, msgspec.json.encode({"object": "list", "data": [model]}))
            if route == ("GET", f"/v1/models/{session.model}"):
                return json_response(200, msgspec.json.encode(model))
            raise Refused(
                404,
                f"The endpoint has no {request.method} {request.path:.60}",
                "set the agent to use chat completions",
                code="route_unknown",
            )
        except Refused as error:
            if self._is_news("refusal", error.code):  # An agent may catch the error, and say nothing.
                log.warning("the endpoint refused a call, and logs no more of this kind: %s", error)
            return json_response(error.status, error_body(error))

    async def _chat(self, request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=OBSERVATION_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            raise Refused(413, f"The body is over {OBSERVATION_BYTES} bytes.", code="over_limit") from None
        session = self._session_of(request)  # The episode may have ended while the body came.
        try:
            chat = read_request(fields := msgspec.json.decode(body, type=Json))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise unreadable(error, body) from None
        self._warn_of(fields, chat, session.policy.group.sampler)
        answer = await session.answer(chat)
        reply = whole_reply(chat, answer.choices, session.model)
        # A caller that hangs up cancels this handler, and nothing is awaited between here and the reply's writing.
        if request.transport and not request.transport.is_closing():
            session.deliver(answer)
        if chat.stream:
            return web.Response(body=as_events(chat, reply), content_type="text/event-stream")
        return web.Response(body=msgspec.json.encode(reply), content_type=JSON)

    def _session_of(self, request: web.Request) -> Session:
        if session := self._sessions.get(request.headers.get("Authorization", "").rpartition(" ")[2]):
            return session
        raise Refused(
            401,
            "The key is that of no episode that is being played",
            "each episode has its own, so make the client inside the agent",
            code="invalid_api_key",
        )

    def _warn_of(self, fields: Json, chat: ChatRequest, sampler: Sampler) -> None:
        settings, most = sampler.settings, sampler.options.sampling.max_new_tokens
        for name, value in unfollowed(fields, settings).items():
            if self._is_news("field", name := name[:60]):
                instead = f"uses the run's, {settings[name]:g}" if name in settings else "ignores that"
                log.warning("the agent asks for %s %s; the endpoint %s", name, in_brief(value), instead)
        if (chat.most_tokens or 0) > most and self._is_news("field", "max_tokens"):
            log.warning("the agent asks for up to %d tokens; --max-new-tokens allows %d", chat.most_tokens, most)

    def _is_news(self, kind: str, name: str) -> bool:
        """True the first time, so that the log has each thing once."""
        if is_new := (kind, name) not in self._told and len(self._told) < MOST_KINDS:
            self._told.add((kind, name))
        return is_new


@asynccontextmanager
async def open_endpoint() -> AsyncIterator[Endpoint]:
    """Serve on a free port, for as long as the block lasts."""
    listener = listen(LOOPBACK, 0)
    endpoint = Endpoint(f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1")
    app = build_app([])
    app.router.add_route("*", "/{path:.*}", endpoint.handle)
    async with listening(app, listener):
        yield endpoint
