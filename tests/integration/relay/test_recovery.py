import ctypes
import json
import socket
import struct
from http.client import HTTPResponse, IncompleteRead

import openai
import psutil
import pytest

from keepturn import ledger
from keepturn.engine.events import Action
from keepturn.lab import Answer, Lab, prose
from keepturn.relay.config import Limits
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import (
    CHAT_PATH,
    CHAT_REQUEST,
    fetch_response,
    send_get,
    send_request,
)
from tests.support.sdk_clients import PROTOCOLS, run_unwrapped_turn
from tests.support.waiting import wait_until

MINIMAL_BACKOFF = {"initialDelayMs": 1, "maxDelayMs": 1}
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def test_client_retry_of_a_failed_request_gets_one_attempt(lab, start_relay):
    lab.load("503*9 reset@100 ok 503")
    relay = start_relay(maxRetries=2, requestBackoff=MINIMAL_BACKOFF)

    def send_and_count(**options):
        return fetch_response(relay.url, **options).status, len(lab.requests)

    reordered = json.dumps(json.loads(CHAT_REQUEST), sort_keys=True).encode()
    assert [send_and_count(), send_and_count(), send_and_count(body=reordered)] == [
        (503, 3),
        (503, 4),
        (503, 5),
    ]
    assert [send_and_count(headers={"authorization": "Bearer another"}), send_and_count()] == [
        (503, 8),
        (503, 9),
    ]
    # A truncation is resumed, and success resets the budget.
    assert [send_and_count(), send_and_count()] == [
        (200, 11),
        (200, 13),
    ]


def test_deadline_ends_an_active_stream(lab, start_relay):
    lab.load("pace:200", Answer(prose(20_000)))
    with pytest.raises(openai.APIError, match="deadline"):
        run_unwrapped_turn(start_relay(deadlineMs=1000).url, "chat")
    assert len(lab.requests) == 1


def test_messages_request_without_v1_prefix_is_resumed(lab, start_relay):
    lab.load("reset@100")
    body = fetch_response(
        start_relay().url, "/gateway/messages", headers={"anthropic-version": "2023-06-01"}
    ).body
    assert (body.count(b"event: message_stop"), len(lab.requests)) == (1, 2)


@each_protocol
@pytest.mark.parametrize("stream", [True, False])
def test_healthy_request_is_sent_once(lab, start_relay, protocol, stream):
    relay = start_relay()
    assert run_unwrapped_turn(relay.url, protocol, stream=stream).text == lab.answer.text
    assert (len(lab.requests), relay.events) == (1, [])


@each_protocol
@pytest.mark.parametrize("step", ["stall@100", "keepalive@100", "hang"])
def test_idle_stream_is_closed_and_resumed(lab, start_relay, protocol, step):
    lab.load(step)
    relay = start_relay(
        silenceMs=300, firstContentMs=500 if step == "hang" else 300_000, requestBackoff=MINIMAL_BACKOFF
    )
    assert run_unwrapped_turn(relay.url, protocol).text == lab.answer.text
    assert relay.events[0].code == "TIMEOUT"
    wait_until(lambda: lab.requests[0].client_closed)


@each_protocol
def test_reply_at_token_limit_is_continued_when_enabled(lab, start_relay, protocol):
    assert (
        run_unwrapped_turn(start_relay(continueOnLimit=3).url, protocol, max_tokens=150).text
        == lab.answer.text
    )


@each_protocol
def test_truncated_reply_continues_on_fallback_with_its_key(lab, start_relay, protocol, monkeypatch):
    monkeypatch.setenv("FALLBACK_KEY", "fallback-key")
    lab.load("reset@100 402*")
    with Lab() as fallback:
        relay = start_relay(
            fallbacks=[{"upstream": f"{fallback.url}/v1", "keyEnv": "FALLBACK_KEY", "model": "other"}]
        )
        assert run_unwrapped_turn(relay.url, protocol).text == lab.answer.text
    (request,) = fallback.requests
    keys = {request.headers.get(name, "").removeprefix("Bearer ") for name in ("authorization", "x-api-key")}
    assert (request.continuation, request.body["model"], keys - {""}) == (True, "other", {"fallback-key"})
    assert Action.SWITCH in [event.action for event in relay.events[:-1]]


def test_probe_ends_the_wait_when_the_upstream_returns(lab, start_relay):
    relay = start_relay(connectionBackoff={"initialDelayMs": 600_000, "maxDelayMs": 600_000})
    fetch_response(relay.url)
    lab.go_down(600)
    wait_until(lambda: not [c for c in psutil.Process().net_connections() if c.raddr[1:] == (lab.port,)])
    connection = send_request(relay.url)
    wait_until(lambda: relay.activity.pending_retries)
    lab.load()
    assert extract_text(connection.getresponse().read()) == lab.answer.text
    assert relay.events[0].wait > 500


@pytest.mark.skipif(not psutil.LINUX, reason="needs a socket filter")
def test_dead_connection_is_detected_before_the_idle_timeout(lab, start_relay):
    lab.load("stall@100")
    relay = start_relay(deadConnectionMs=4000, silenceMs=3_600_000)
    response = send_request(relay.url).getresponse()
    (lab_connection,) = [
        c for c in psutil.Process().net_connections() if c.laddr.port == lab.port and c.raddr
    ]
    attach_filter, drop_all = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    # The filter drops every packet.
    with socket.fromfd(lab_connection.fd, lab_connection.family, lab_connection.type) as peer:
        peer.setsockopt(socket.SOL_SOCKET, attach_filter, struct.pack("HP", 1, ctypes.addressof(drop_all)))
    assert extract_text(response.read()) == lab.answer.text
    assert relay.events[0].code == "TRANSPORT"


@each_protocol
@pytest.mark.parametrize("script", ["503:0.5", "reset@100 503:0.5", "stall:0.5@100"])
def test_sdks_accept_heartbeats_during_a_wait(lab, start_relay, protocol, script):
    lab.load(script)
    relay = start_relay(limits=Limits(hold_seconds=0.1, keep_alive_seconds=0.05))
    assert run_unwrapped_turn(relay.url, protocol).text == lab.answer.text


def test_waiting_client_gets_200_and_heartbeats_after_hold_seconds(lab, start_relay):
    lab.load("503:600")
    response = send_request(
        start_relay(limits=Limits(hold_seconds=0.2, keep_alive_seconds=0.05)).url
    ).getresponse()
    assert response.status == 200
    assert all(response.read1() for _ in range(3))
    assert len(lab.requests) == 1


def test_failure_in_mid_stream_sends_error_event_and_aborts(lab, start_relay):
    lab.load("reset@100 402*")
    with pytest.raises(IncompleteRead) as caught:
        fetch_response(start_relay(requestBackoff=MINIMAL_BACKOFF).url)
    last = caught.value.partial.strip().splitlines()[-1]
    assert "Insufficient Balance" in json.loads(last.removeprefix(b"data: "))["error"]["message"]


@pytest.mark.parametrize("step", ["stall@10", "hang", "503:600"])
def test_client_disconnect_ends_the_upstream_request_or_wait(lab, start_relay, step):
    lab.load(step)
    relay = start_relay()
    connection = send_request(relay.url)
    wait_until(lambda: relay.activity.pending_retries if step == "503:600" else lab.requests)
    connection.close()
    wait_until(lambda: not relay.activity.open_request_count and lab.requests[0].ended)
    assert (len(lab.requests), relay.activity.pending_retries) == (1, {})
    assert b'outcome="stopped"} 1' in send_get(relay.url, "/keepturn/metrics").body


def test_recoveries_are_recorded_in_ledger_and_metrics(lab, start_relay):
    lab.load("503 reset@100")
    relay = start_relay(requestBackoff=MINIMAL_BACKOFF)
    fetch_response(relay.url)
    rows = wait_until(lambda: [row for row in ledger.read_rows(ledger.get_ledger_path()) if row.outcome])
    assert [(row.door, row.action, row.outcome, row.kept > 0) for row in rows] == [
        ("relay", "retry", "saved", False),
        ("relay", "resume", "saved", True),
    ]
    assert {
        'keepturn_requests_total{route="default",outcome="saved"} 1',
        'keepturn_recoveries_total{route="default",action="resume",kind="cut"} 1',
        "keepturn_open_requests 0",
    } <= set(send_get(relay.url, "/keepturn/metrics").body.decode().splitlines())


def test_healthy_streams_reuse_the_upstream_connection(lab, start_relay):
    relay, ports = start_relay(), set()
    for _ in range(3):
        fetch_response(relay.url)
        wait_until(lambda: lab.requests[-1].ended)
        ports |= {c.laddr.port for c in psutil.Process().net_connections() if c.raddr[1:] == (lab.port,)}
    assert 0 < len(ports) < 3


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_separately_sent_events_keep_order_and_framing(lab, start_relay, version):
    lab.load("pace:1000+reset@200 pace:1000")
    head = (
        f"POST {CHAT_PATH} HTTP/{version}\r\nhost: localhost\r\ncontent-length: {len(CHAT_REQUEST)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", int(start_relay().url.rpartition(":")[2]))) as client:
        client.sendall(head.encode() + CHAT_REQUEST)
        with HTTPResponse(client) as response:
            response.begin()
            stream = response.read()
    assert extract_text(stream) == lab.answer.text
    assert all(line.startswith(b"data: ") for line in stream.split(b"\n\n")[:-1])
