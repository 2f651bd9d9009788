import json

import pytest

from keepturn.errors import KeepturnError
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import CHAT_PATH, fetch_response, send_get

APP_ORIGIN = "app://notes"
TOKEN = "a-long-enough-secret"
PREFLIGHT_HEADERS = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-api-key",
}


def test_preflight_is_answered_by_the_relay_without_a_token(start_relay, echo):
    response = fetch_response(
        start_relay(echo.url, token=TOKEN, origins=[APP_ORIGIN]).url,
        CHAT_PATH,
        None,
        {"Origin": APP_ORIGIN, **PREFLIGHT_HEADERS},
        "OPTIONS",
    )
    allowed = [
        response.headers[f"access-control-allow-{suffix}"] for suffix in ("origin", "methods", "headers")
    ]
    assert (response.status, allowed) == (204, [APP_ORIGIN, "POST", "authorization,x-api-key"])
    assert echo.requests == []


def test_resumed_stream_has_cors_header_for_allowed_origin(lab, start_relay):
    lab.load("reset@100")
    response = fetch_response(
        start_relay(origins=[APP_ORIGIN]).url, headers={"Origin": APP_ORIGIN, "Sec-Fetch-Site": "cross-site"}
    )
    assert (extract_text(response.body), response.headers["access-control-allow-origin"]) == (
        lab.answer.text,
        APP_ORIGIN,
    )


@pytest.mark.parametrize("status", [200, 400])
def test_origin_is_not_forwarded_and_upstream_cors_headers_are_replaced(start_relay, echo, status):
    echo.status, echo.headers = status, {"Access-Control-Allow-Origin": "*"}
    response = send_get(
        start_relay(echo.url, origins=[APP_ORIGIN]).url,
        "/models",
        {"Origin": APP_ORIGIN, "Sec-Fetch-Site": "cross-site"},
    )
    assert (response.status, response.headers.get_all("access-control-allow-origin")) == (
        status,
        [APP_ORIGIN],
    )
    assert not {"origin", "sec-fetch-site"} & {name.lower() for name in echo.requests[0].headers}


def test_allowed_origin_without_token_gets_401_with_cors_header(start_relay):
    response = fetch_response(
        start_relay(token=TOKEN, origins=[APP_ORIGIN]).url, headers={"Origin": APP_ORIGIN}
    )
    assert (response.status, response.headers["access-control-allow-origin"]) == (401, APP_ORIGIN)


def test_wildcard_origin_matches_any_host_of_its_scheme_only(start_relay, echo):
    relay = start_relay(echo.url, origins=["vscode-webview://*"])
    origins = ("vscode-webview://0a1b2c", "https://vscode-webview", "vscode-webview.x://a")
    assert [send_get(relay.url, "/models", {"Origin": origin}).status for origin in origins] == [
        200,
        403,
        403,
    ]


@pytest.mark.parametrize(
    "origin", ["app://notes.example", "app://notes:1", "https://notes", "null", "caf\xe9"]
)
def test_unlisted_origin_gets_403_and_one_log_warning(lab, start_relay, caplog, origin):
    relay = start_relay(token=TOKEN, origins=[APP_ORIGIN])
    for method in ("OPTIONS", "POST"):
        response = fetch_response(
            relay.url, f"/{TOKEN}{CHAT_PATH}", None, {"Origin": origin, **PREFLIGHT_HEADERS}, method
        )
        assert (response.status, response.headers["access-control-allow-origin"]) == (403, None)
    message = json.loads(response.body)["error"]["message"]
    assert origin.removesuffix("\xe9") in message
    assert "add it to allowedOrigins" in message
    assert (caplog.text.count("allowedOrigins"), lab.requests) == (1, [])


def test_null_origin_requires_a_token(start_relay, echo):
    with pytest.raises(KeepturnError, match="needs a KEEPTURN_TOKEN"):
        start_relay(origins=["null"])
    relay = start_relay(echo.url, token=TOKEN, origins=["null"])
    assert send_get(relay.url, f"/{TOKEN}/models", {"Origin": "null"}).status == 200
