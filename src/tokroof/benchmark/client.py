"""All of the benchmark's HTTP: one server, no proxy, no redirect, bounded reads."""

import errno
import json
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import aiohttp

from tokroof.benchmark.address import Address
from tokroof.benchmark.options import ENDPOINTS
from tokroof.benchmark.record import Timing
from tokroof.benchmark.stream import Failure, Reply, error_message
from tokroof.units import MIB, show_ms

_MAX_PAGE_BYTES = 16 * MIB
_PAGE_TIMEOUT_S = 10
_FAULTS = (Failure, aiohttp.ClientError, OSError)


async def _stamp_sending(_session: object, trace: SimpleNamespace, _chunk: object) -> None:
    # Start the clock as the body leaves. Connecting isn't counted, since real clients pool their
    # connections, and neither is the time spent preparing the other requests of a burst.
    timing, origin_s = trace.trace_request_ctx or (None, 0)
    if timing:
        timing.sent_s = perf_counter() - origin_s


async def _read(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    while len(body) < _MAX_PAGE_BYTES and (data := await response.content.readany()):
        body += data
    return body.decode(errors="replace")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if 300 <= response.status < 400:
        raise Failure("redirect", f"it points to {response.headers.get('Location', 'nowhere')}")
    if response.status != 200:
        raise Failure(f"http_{response.status}", error_message(_json(await _read(response))))


class Client:
    """Create and close it inside the event loop."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address, self._timeout_s = address, timeout_s
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_stamp_sending)
        headers = {"Accept-Encoding": "identity"}  # compression would hold tokens back
        if address.key:
            headers["Authorization"] = f"Bearer {address.key}"
        self.session = aiohttp.ClientSession(
            # A connection for each request: llama-server drops some that are reused after a stream.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=float("inf")),
            trace_configs=[trace],
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )

    def _explain(self, error: Exception, timeout_s: float) -> Failure:
        if isinstance(error, Failure):
            return Failure(error.cause, self.address.quote(error.detail))
        if isinstance(error, TimeoutError):
            return Failure("timeout", f"no whole reply in {show_ms(timeout_s * 1e3)}")
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return Failure("client_limit", "too many open files here; raise ulimit -n")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
            return Failure("connection", self.address.quote(error))
        # aiohttp's own words for these can hold a piece of the reply, so they aren't repeated.
        if isinstance(error, aiohttp.ClientResponseError):
            return Failure("no_stream", "the reply is not HTTP")
        return Failure("cut_stream", "the connection closed before the reply ended")

    async def page(self, url: str) -> str:
        """A page of this server, or a `Failure`."""
        timeout = aiohttp.ClientTimeout(total=min(self._timeout_s, _PAGE_TIMEOUT_S))
        try:
            async with self.session.get(url, allow_redirects=False, timeout=timeout) as response:
                await _check_status(response)
                return await _read(response)
        except _FAULTS as error:
            failure = self._explain(error, timeout.total or 0)
        raise failure  # outside the handler: aiohttp's errors carry the request's headers

    async def data(self, url: str) -> dict[str, Any]:
        """A page's JSON object; empty if it holds something else."""
        value = _json(await self.page(url))
        return value if isinstance(value, dict) else {}

    async def generate(self, body: dict[str, Any], input_tokens: int, origin_s: float) -> Timing:
        """Send one request. `input_tokens` stands where the server gives no count."""
        timing = Timing(perf_counter() - origin_s, input_tokens=input_tokens)
        reply = Reply(timing)
        url = self.address.api + ENDPOINTS[self.address.endpoint]
        try:
            async with self.session.post(
                url, json=body, allow_redirects=False, trace_request_ctx=(timing, origin_s)
            ) as response:
                await _check_status(response)
                while not reply.done and (data := await response.content.readany()):
                    reply.feed(data, perf_counter() - origin_s)
                reply.close(perf_counter() - origin_s)
        except _FAULTS as error:
            failure = self._explain(error, self._timeout_s)
            timing.failure, timing.detail = failure.cause, str(failure.detail)
            timing.first_s, timing.end_s = None, perf_counter() - origin_s
        return timing
