import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from keepturn.errors import KeepturnError
from keepturn.lab import Answer, Lab, Reply, ScriptError, ToolCall, prose
from tests.support.faults import FAULTS, PERMANENT_ERRORS
from tests.support.sdk_clients import USER_MESSAGE
from tests.support.waiting import wait_until

ANSWER = Answer("One two three four", "Think it over", (ToolCall("write", {"a": "b c"}),))
FINISH_MARKERS = {
    "/messages": b'"stop_reason":"',
    "/chat/completions": b'"finish_reason":"',
    "/responses": b"response.completed",
}


def build_body(content="Hello", **fields):
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "input": messages, **fields}


def read_response(http, path="/chat/completions", stream=True):
    """Return the received bytes, and the type of the transport error if there was one."""
    received = b""
    try:
        with http.stream("POST", path, json=build_body(stream=stream)) as response:
            for chunk in response.iter_bytes():
                received += chunk
    except httpx2.TransportError as error:
        return received, type(error)
    return received, None


@pytest.mark.parametrize("path", FINISH_MARKERS)
@pytest.mark.parametrize(
    ("truncation", "error"),
    [("reset", httpx2.ReadError), ("eof", httpx2.RemoteProtocolError)]
    + [(truncation, None) for truncation in ("end", "done", "broken", "error")],
)
def test_truncation_sends_preceding_tokens_without_finish_reason(lab, http, path, truncation, error):
    lab.load(f"{truncation}@2*", ANSWER)
    received, error_type = read_response(http, path)
    assert error_type is error
    assert b'" two"' in received
    assert b"three" not in received
    assert FINISH_MARKERS[path] not in received
    assert lab.billed == len("Think it overOne two")
    assert not lab.requests[0].client_closed

    received, error_type = read_response(http, path, stream=False)
    assert error_type is error
    assert b"three" not in received


@pytest.mark.parametrize(
    ("position", "expected_output"),
    [
        ("@start", ""),
        ("@reasoning:2", "Think it"),
        ("@0", "Think it over"),
        ("", "Think it overOne two"),
        ("@4", "Think it overOne two three four"),
        ("@tool", 'Think it overOne two three four{"a":'),
        ("@end", 'Think it overOne two three four{"a": "b c"}'),
    ],
)
def test_truncation_occurs_at_the_scripted_position(lab, http, position, expected_output):
    lab.load(f"end{position}", ANSWER)
    assert FINISH_MARKERS["/chat/completions"] not in read_response(http)[0]
    assert lab.billed == len(expected_output)


@pytest.mark.parametrize("position", ["5", "reasoning:4", "tool:2"])
def test_response_shorter_than_the_position_is_not_truncated(lab, http, position):
    lab.load(f"reset@{position}", ANSWER)
    assert read_response(http)[0].endswith(b"data: [DONE]\n\n")


def test_error_finish_reason_uses_the_format_of_each_protocol(lab, http):
    lab.load("finish@2*3 finish:content_filter@2", ANSWER)
    assert b'"finish_reason":"insufficient_system_resource"' in read_response(http)[0]
    assert b'"stop_reason":"insufficient_system_resource"' in read_response(http, "/messages")[0]
    assert b"event: response.failed" in read_response(http, "/responses")[0]
    assert b'"stop_reason":"refusal"' in read_response(http, "/messages")[0]


def test_slow_reader_receives_all_data_before_a_reset(lab, http):
    lab.load("reset@end", Answer(prose(3000) + " LAST"))
    received = b""
    with (
        pytest.raises(httpx2.ReadError),
        http.stream("POST", "/messages", json=build_body(stream=True)) as reply,
    ):
        time.sleep(0.3)
        for chunk in reply.iter_bytes():
            received += chunk
    assert b" LAST" in received


@pytest.mark.parametrize(
    ("step", "last_frame"), [("stall@2", b" two"), ("keepalive@2", b": keep-alive"), ("linger", b"[DONE]")]
)
def test_stalled_stream_stays_open_until_the_client_disconnects(lab, http, step, last_frame):
    lab.load(step, ANSWER)
    with http.stream("POST", "/chat/completions", json=build_body(stream=True)) as response:
        chunks = response.iter_bytes()
        assert any(last_frame in chunk for chunk in chunks)
        assert lab.requests[0].ended is None
    wait_until(lambda: lab.requests[0].ended)
    assert lab.requests[0].client_closed


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("step", ["stall:0.1@2", "keepalive:0.15@2", "slow:0.1", "hang:0.1", "pace:100"])
def test_pause_delays_the_response_without_changing_it(lab, send_request, step, stream):
    lab.load(step, ANSWER)
    start_time = time.monotonic()
    assert send_request("chat", stream=stream).text == ANSWER.text
    assert time.monotonic() - start_time >= 0.08


def test_an_outage_closes_the_port_and_every_connection(lab, http):
    lab.load("stall@1 outage:600")
    with ThreadPoolExecutor() as pool:
        other_response = pool.submit(read_response, http)
        wait_until(lambda: lab.billed)
        assert read_response(http)[1] is not None
        assert other_response.result()[1] is httpx2.ReadError
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", lab.port))

    lab.go_down(0.05)
    (outage,) = lab.outages
    wait_until(lambda: outage.ended)
    assert read_response(http)[1] is None
    assert [request.client_closed for request in lab.requests] == [False] * 3


def test_loading_ends_an_outage(lab, http):
    lab.go_down(600)
    lab.load()
    assert read_response(http)[1] is None
    assert lab.outages == []


def test_named_failures_and_raw_replies_have_the_scripted_status_and_body(lab, http):
    lab.load(["html-200", "error-200", "overflow-502", Reply(418, {"x-why": "tea"}, "no"), "drop"])
    page, error, overflow, raw = (http.post("/messages", json=build_body()) for _ in range(4))
    assert (page.status_code, page.headers["content-type"]) == (200, "text/html")
    assert (error.status_code, error.json()["type"]) == (200, "error")
    assert (overflow.status_code, "context window" in overflow.text) == (502, True)
    assert (raw.status_code, raw.headers["x-why"], raw.text) == (418, "tea", "no")
    assert read_response(http) == (b"", httpx2.ReadError)


def test_bad_json_step_sends_unparsable_arguments(lab, send_request):
    lab.load("bad-json", ANSWER)
    with pytest.raises(json.JSONDecodeError):
        send_request("chat", stream=False)


def test_random_truncations_are_determined_by_the_seed():
    def get_billed_counts(seed):
        with (
            Lab(pace=20_000, mean_cut_seconds=0.002, seed=seed) as lab,
            httpx2.Client(trust_env=False) as http,
        ):
            assert all(read_response(http, f"{lab.url}/messages")[1] for _ in range(3))
            return [request.billed for request in lab.requests]

    assert get_billed_counts(1) == get_billed_counts(1) != get_billed_counts(2)


def test_side_requests_have_their_own_script_and_count(lab, http):
    lab.load("402", side_script="503")
    title = build_body(system="Create a concise title for this session.")
    compaction = build_body("You are now acting as a compaction engine for this assistant.", tools=[{}])
    assert http.head("/hello").status_code == 200
    assert http.post("/messages/count_tokens", json=build_body()).json()["input_tokens"] > 0
    assert http.post("/messages", json=title).status_code == 503
    assert "Lab session" in http.post("/messages", json=compaction).text
    assert http.post("/messages?beta=true", json=build_body("Give me a short title")).status_code == 402
    assert (len(lab.requests), len(lab.side_requests), lab.billed) == (1, 4, 0)


def test_each_conversation_advances_its_own_script(lab, http):
    lab.load("500")
    a, b = lab.register("a", "401", Answer("Mine")), "Go [lab:b 503 429]"
    replies = [http.post("/messages", json=build_body(prompt)) for prompt in (a, b, "Hello", b, a, b)]
    assert [reply.status_code for reply in replies] == [401, 503, 500, 429, 200, 200]
    assert "Mine" in replies[4].text
    assert http.post("/messages", json=build_body(), headers={"x-lab": "c 404"}).status_code == 404
    assert [request.conversation for request in lab.requests] == ["a", "b", "", "b", "a", "b", "c"]


@pytest.mark.parametrize(
    "content", ["", "[]", "{}", '{"messages": [1]}', json.dumps(build_body("[lab:x rset]"))]
)
def test_unparsable_request_gets_400_and_consumes_no_step(lab, http, content):
    lab.load("503")
    assert http.post("/messages", content=content).status_code == 400
    assert http.post("/messages", json={"messages": [USER_MESSAGE]}).status_code == 503


def test_request_body_is_discarded_when_keep_bodies_is_false():
    with Lab(keep_bodies=False) as lab:
        httpx2.post(f"{lab.url}/messages", json=build_body("x" * 3_000_000), trust_env=False)
    assert (lab.requests[0].body, lab.requests[0].prompt.last_turn) == (None, "")
    assert lab.billed == lab.answer.size


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ("rest@4", "did you mean 'reset'"),
        ("reset@soon", "a position is"),
        ("reset:4", "like reset@40"),
        ("outage", "like outage:2"),
        ("stall:-1", "not a number"),
        ("200", "from 400 to 599"),
        ("reset@1+eof@2", "more than one truncation"),
        ("503+restart", "two steps"),
        ("503*x", "to repeat"),
        ("503* ok", "must come last"),
        ([503], "write a string"),
    ],
)
def test_invalid_step_error_suggests_valid_syntax(script, expected_message):
    with pytest.raises(ScriptError, match=expected_message):
        Lab(script)


def test_port_in_use_raises_an_error_that_names_the_port(lab):
    with pytest.raises(KeepturnError, match=f"cannot listen on port {lab.port}"), Lab(port=lab.port):
        pass


def test_every_listed_fault_produces_a_faulty_response(lab, http):
    for fault in FAULTS:
        lab.load(fault.script, fault.answer)
        received, _ = read_response(http)
        is_healthy = lab.billed == fault.answer.size and received.endswith(b"[DONE]\n\n")
        assert not is_healthy, fault
    for _, script, expected_message in PERMANENT_ERRORS:
        lab.load(script)
        assert expected_message in http.post("/messages", json=build_body()).text


def test_lab_command_serves_its_script(http):
    command = [sys.executable, "-m", "keepturn", "lab", "--script", "503*2", "--words", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert [http.post(f"{url}/messages", json=build_body()).status_code for _ in range(3)] == [
                503,
                503,
                200,
            ]
            assert "503" in process.stdout.readline()
        finally:
            process.terminate()
