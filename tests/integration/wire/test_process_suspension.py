"""The response arrives while the client process is suspended for longer than its idle timeout."""

import subprocess
import sys
import time

import psutil
import pytest

from keepturn.lab import Answer, Lab, prose
from tests.support.waiting import wait_until

IDLE_TIMEOUT = 3
PROGRAM = f"""
import asyncio, sys, keepturn, openai

def print_chunk(chunk):
    print(chunk.choices[0].delta.content or "", end="", flush=True)

async def read_async():
    async for chunk in await create_stream():
        print_chunk(chunk)

def create_stream():
    client = getattr(openai, sys.argv[1])(base_url=sys.argv[2], api_key="key")
    chat = keepturn.wrap(client, silence_ms={IDLE_TIMEOUT}000).chat.completions
    return chat.create(model="lab", messages=[dict(role="user", content="Hi")], stream=True)

asyncio.run(read_async()) if "Async" in sys.argv[1] else list(map(print_chunk, create_stream()))
"""


@pytest.mark.parametrize("client", ["OpenAI", "AsyncOpenAI"])
def test_process_suspended_past_idle_timeout_reads_the_response_without_a_retry(client):
    answer = Answer(prose(40))
    with Lab("stall:1@1", answer) as lab:
        command = [sys.executable, "-c", PROGRAM, client, f"{lab.url}/v1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            first_character = child.stdout.read(1)
            time.sleep(0.1)
            psutil.Process(child.pid).suspend()
            try:
                wait_until(lambda: lab.requests[0].ended)
                time.sleep(IDLE_TIMEOUT)
            finally:
                psutil.Process(child.pid).resume()
            assert (first_character + child.stdout.read(), len(lab.requests)) == (answer.text, 1)
