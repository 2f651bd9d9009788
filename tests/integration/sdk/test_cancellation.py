"""Each wait in these tests would last ten minutes or more, so a test finishes only if it is cancelled."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from keepturn.lab import Answer, ToolCall, prose
from tests.support.faults import TEXT_ANSWER
from tests.support.sdk_clients import USER_MESSAGE, create_wrapped_client, prepare_sdk_call
from tests.support.waiting import wait_until

LONG_TIMEOUTS = {"silence_ms": 600_000, "first_content_ms": 600_000}
# (script, number of requests that the lab has received when the client blocks)
BLOCKING_SCRIPTS = [("reset@50 429:600", 2), ("stall@50", 1), ("reset@50 hang", 2), ("reset@50 503 hang", 3)]
CHAT_ARGUMENTS = {"model": "lab", "messages": [USER_MESSAGE], "stream": True}


def wait_until_blocked(lab, request_count):
    wait_until(lambda: len(lab.requests) == request_count)
    time.sleep(0.2)


def assert_requests_closed(lab, request_count):
    wait_until(lambda: all(request.ended for request in lab.requests))
    assert len(lab.requests) == request_count


@pytest.mark.parametrize(("script", "request_count"), BLOCKING_SCRIPTS)
@pytest.mark.parametrize("target", ["stream", "client"])
def test_close_from_another_thread_ends_the_read(lab, script, request_count, target):
    lab.load(script, TEXT_ANSWER)
    client = create_wrapped_client("chat", lab.url, **LONG_TIMEOUTS)
    stream = client.chat.completions.create(**CHAT_ARGUMENTS)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(list, stream)
        wait_until_blocked(lab, request_count)
        (stream if target == "stream" else client).close()
        assert "closed" in f"{reader.exception()} {reader.exception().__cause__}"
    assert_requests_closed(lab, request_count)


@pytest.mark.parametrize(("script", "request_count"), BLOCKING_SCRIPTS)
@pytest.mark.parametrize("method", ["cancel", "close"])
def test_cancel_or_close_from_another_task_ends_the_read(lab, script, request_count, method):
    async def read_stream(stream):
        return [chunk async for chunk in stream]

    async def main():
        async with create_wrapped_client("chat", lab.url, is_async=True, **LONG_TIMEOUTS) as client:
            stream = await client.chat.completions.create(**CHAT_ARGUMENTS)
            reader = asyncio.create_task(read_stream(stream))
            await asyncio.to_thread(wait_until_blocked, lab, request_count)
            reader.cancel() if method == "cancel" else await stream.close()
            with pytest.raises(asyncio.CancelledError if method == "cancel" else Exception):
                await reader
            await asyncio.to_thread(assert_requests_closed, lab, request_count)

    lab.load(script, TEXT_ANSWER)
    asyncio.run(main())


def test_closing_the_client_ends_a_wait_before_the_first_response(lab):
    lab.load("429:600", TEXT_ANSWER)
    client = create_wrapped_client("chat", lab.url)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.chat.completions.create, **CHAT_ARGUMENTS)
        wait_until_blocked(lab, 1)
        client.close()
        assert isinstance(call.exception(), openai.APIConnectionError)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(("script", "request_count"), BLOCKING_SCRIPTS[:2])
def test_sigint_ends_the_read(lab, script, request_count):
    def send_sigint():
        wait_until_blocked(lab, request_count)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    lab.load(script, TEXT_ANSWER)
    stream = create_wrapped_client("chat", lab.url, **LONG_TIMEOUTS).chat.completions.create(**CHAT_ARGUMENTS)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=send_sigint).start()
            list(stream)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert_requests_closed(lab, request_count)


def test_leaving_a_stream_early_closes_its_request(lab):
    lab.load("stall@50", TEXT_ANSWER)
    with create_wrapped_client("chat", lab.url).chat.completions.create(**CHAT_ARGUMENTS) as stream:
        next(stream)
    assert_requests_closed(lab, 1)


def test_sync_caller_can_close_stream_while_call_is_held(lab, protocol):
    lab.load("pace:20", answer := Answer(tool_calls=[ToolCall("write", {"content": prose(400)})]))
    resource, arguments = prepare_sdk_call(protocol, create_wrapped_client(protocol, lab.url))
    resource.create(**arguments, stream=True).close()
    wait_until(lambda: lab.requests[0].client_closed)
    assert lab.billed < answer.size / 10
