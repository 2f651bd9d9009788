import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepturn.engine.failures.classification import classify_connection_error, classify_response
from keepturn.engine.failures.failure import CONTEXT_OVERFLOW_CODE, Kind
from keepturn.engine.failures.finish import classify_finish_reason

BUSY, ACCOUNT, NON_RETRYABLE = Kind.BUSY, Kind.ACCOUNT, Kind.HOPELESS


def build_error_body(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


WRAPPED_400 = build_error_body(
    "gave up: " + build_error_body(build_error_body("bad block", type="invalid_request_error"), code=400),
    type="overloaded",
)
RESPONSE_CASES = [
    (503, "no healthy upstream", BUSY, "SERVER"),
    (502, "<html><title>502</title><body>Content policy. Invalid API key.</body></html>", BUSY, "SERVER"),
    (408, "", BUSY, "HTTP_408"),
    (429, build_error_body("Slow down"), BUSY, "RATE_LIMIT"),
    (
        429,
        build_error_body("Quota exceeded: requests per minute. Check billing.", code="insufficient_quota"),
        BUSY,
        "RATE_LIMIT",
    ),
    (403, build_error_body("Rate limit hit for this key"), BUSY, "RATE_LIMIT"),
    (400, build_error_body("系统繁忙，请稍后再试"), BUSY, "SERVER"),
    (400, build_error_body("Request timed out while fetching the file"), BUSY, "TIMEOUT"),
    (200, build_error_body("upstream fell over", code=503), BUSY, "SERVER"),
    (200, build_error_body("something odd"), BUSY, "SERVER"),
    (200, build_error_body("hold on", code=429), BUSY, "RATE_LIMIT"),
    (401, "", ACCOUNT, "AUTH"),
    (400, build_error_body("API key not valid. Pass a valid one."), ACCOUNT, "AUTH"),
    (403, build_error_body("您的账户余额不足"), ACCOUNT, "QUOTA"),
    (500, build_error_body("Insufficient credits on this account"), ACCOUNT, "QUOTA"),
    (429, build_error_body("Monthly spend limit reached"), ACCOUNT, "QUOTA"),
    (429, build_error_body("Rate limit on requests per day reached"), ACCOUNT, "QUOTA"),
    (429, build_error_body("Request too large for m on tokens per min: 9 > 8"), ACCOUNT, "QUOTA"),
    (
        200,
        json.dumps({"choices": None, "base_resp": {"status_msg": "insufficient balance"}}),
        ACCOUNT,
        "QUOTA",
    ),
    (404, build_error_body("No such model"), ACCOUNT, "HTTP_404"),
    (
        502,
        build_error_body("This model's maximum context length is 8 tokens"),
        NON_RETRYABLE,
        CONTEXT_OVERFLOW_CODE,
    ),
    (200, build_error_body("输入内容超过模型上下文长度"), NON_RETRYABLE, CONTEXT_OVERFLOW_CODE),
    (500, build_error_body("Input exceeds the model's context size"), NON_RETRYABLE, CONTEXT_OVERFLOW_CODE),
    (500, build_error_body("Blocked by the content filter"), NON_RETRYABLE, "CONTENT_FILTER"),
    (403, build_error_body("This model is not available in your region"), NON_RETRYABLE, "HTTP_403"),
    (
        400,
        build_error_body("`timeout` must be a number, at most 5 per minute"),
        NON_RETRYABLE,
        "INVALID_REQUEST",
    ),
    (
        422,
        json.dumps({"detail": [{"msg": "bad", "input": "please try again later"}]}),
        NON_RETRYABLE,
        "INVALID_REQUEST",
    ),
    (403, build_error_body("Blocked", code="misalignment_policy_violation"), NON_RETRYABLE, "CONTENT_FILTER"),
    (
        200,
        build_error_body("Try again later", code="misalignment_policy_violation"),
        NON_RETRYABLE,
        "CONTENT_FILTER",
    ),
    (
        200,
        build_error_body("The image could not be read", code="image_parse_error"),
        NON_RETRYABLE,
        "INVALID_REQUEST",
    ),
    (
        400,
        build_error_body("Bad schema for 'get_rate_limit'", type="invalid_request_error"),
        NON_RETRYABLE,
        "INVALID_REQUEST",
    ),
    (
        400,
        build_error_body("Bad value: 'connection refused'", type="invalid_request_error"),
        NON_RETRYABLE,
        "INVALID_REQUEST",
    ),
    (400, build_error_body("Timeout while downloading a.png", type="invalid_request_error"), BUSY, "TIMEOUT"),
    (429, build_error_body("See our usage policies on limits", type="rate_limit_error"), BUSY, "RATE_LIMIT"),
    (
        500,
        build_error_body("Failed to parse tool call arguments as JSON"),
        Kind.UNUSABLE,
        "MALFORMED_RESPONSE",
    ),
    (422, build_error_body("upstream account unavailable"), BUSY, "SERVER"),
    (529, WRAPPED_400, NON_RETRYABLE, "INVALID_REQUEST"),
    (307, "", NON_RETRYABLE, "HTTP_307"),
    (200, "<html><title>Sign in to the Wi-Fi</title></html>", Kind.UNUSABLE, "MALFORMED_RESPONSE"),
    (200, json.dumps({"ok": True, "error": None}), Kind.UNUSABLE, "MALFORMED_RESPONSE"),
]


@pytest.mark.parametrize(
    ("status", "body", "kind", "code"), RESPONSE_CASES, ids=lambda value: str(value)[:40]
)
def test_response_is_classified_by_labels_text_and_status(status, body, kind, code):
    failure = classify_response(status, {}, body, now=0)
    assert (failure.kind, failure.code) == (kind, code)


@pytest.mark.parametrize(
    ("headers", "body", "expected_seconds"),
    [
        ({"retry-after": "1.5"}, "", 1.5),
        ({"retry-after-ms": "250", "retry-after": "9"}, "", 0.25),
        ({"retry-after": "Thu, 01 Jan 1970 00:17:10 GMT"}, "", 30),
        ({"retry-after": "Fri, 01 Jan 2027 00:00:20 GMT", "date": "Fri, 01 Jan 2027 00:00:00 GMT"}, "", 20),
        ({"retry-after": "soon"}, "", None),
        ({"retry-after": "inf"}, "", None),
        ({}, build_error_body("", retry_after=7), 7),
        ({}, build_error_body("", details=[{"retryDelay": "12s"}]), 12),
        ({}, build_error_body("", resets_at=1060), 60),
        ({}, build_error_body("Please try again in 1m30.5s."), 90.5),
        ({}, build_error_body("Retry after 20 seconds"), 20),
        ({}, build_error_body("Try again in 340ms"), 0.34),
        ({}, build_error_body("请 5 秒后重试"), 5),
    ],
)
def test_retry_after_is_read_from_headers_fields_or_text(headers, body, expected_seconds):
    assert classify_response(429, headers, body, now=1000).retry_after == pytest.approx(expected_seconds)


def test_explicit_retry_hints_set_kind_and_is_final():
    assert classify_response(400, {"x-should-retry": "true"}, "", 0).kind is BUSY
    assert classify_response(503, {"x-should-retry": "false"}, "", 0).is_final
    assert not classify_response(503, {}, "", 0).is_final
    assert classify_response(404, {}, build_error_body("No", retryable=False), 0).is_final
    assert classify_response(
        429, {}, build_error_body("Upgrade your plan", type="usage_not_included"), 0
    ).is_final
    assert not classify_response(401, {"x-should-retry": "false"}, "", 0).is_final


def test_failure_that_is_transient_by_text_alone_is_inferred():
    assert classify_response(400, {}, build_error_body("Network error"), 0).is_inferred
    assert not classify_response(502, {}, build_error_body("Network error"), 0).is_inferred


@pytest.mark.parametrize("prefix", ["balance", "exceed", "daily ", "try again in "])
@pytest.mark.parametrize("filler", ["a", "a ", "balance", "1"])
def test_long_repetitive_error_is_classified_without_excessive_backtracking(prefix, filler):
    """A pattern with superlinear matching time would exceed the test timeout on this input."""
    assert (
        classify_response(400, {}, build_error_body(prefix + filler * (60_000 // len(filler))), 0).kind
        is NON_RETRYABLE
    )


def test_provider_message_is_preserved():
    assert (
        classify_response(402, {}, build_error_body("Top up, please", type="billing"), 0).message
        == "Top up, please"
    )


def test_only_known_failure_finish_reasons_are_failures():
    reasons = [
        "stop",
        "pause_turn",
        "novel",
        "network_error",
        "SENSITIVE",
        "length",
        "upstream_error",
        "terror",
    ]
    kinds = [failure and failure.kind for failure in map(classify_finish_reason, reasons)]
    assert kinds == [None, None, None, BUSY, NON_RETRYABLE, Kind.LIMIT, BUSY, None]
    assert classify_finish_reason("function_call_filter: MALFORMED_FUNCTION_CALL").kind is Kind.UNUSABLE
    assert classify_finish_reason("guardrail_intervened").code == "CONTENT_FILTER"


def test_timeout_is_offline_only_if_connect_failed():
    assert classify_connection_error("", responded=False, timed_out=True).kind is Kind.STALL
    assert (
        classify_connection_error("", responded=False, timed_out=True, connect_failed=True).kind
        is Kind.OFFLINE
    )


def test_certificate_error_is_unusable_rather_than_offline():
    assert classify_connection_error("CERT_HAS_EXPIRED", responded=False).kind is Kind.UNUSABLE
    assert (
        classify_connection_error("Cannot connect to host certificates.example:443", responded=False).kind
        is Kind.OFFLINE
    )


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(),
    lambda children: (
        st.lists(children) | st.dictionaries(st.sampled_from(["error", "code", "retry_after", "x"]), children)
    ),
)


@given(
    st.integers(200, 599),
    st.text(),
    st.text() | JSON_VALUES.map(json.dumps) | st.just('{"a":' * 20_000 + "1}"),
)
def test_arbitrary_response_yields_valid_failure(status, retry_after, body):
    failure = classify_response(status, {"retry-after": retry_after}, body, 0)
    assert failure.code
    assert failure.message
    assert failure.retry_after is None or failure.retry_after >= 0
