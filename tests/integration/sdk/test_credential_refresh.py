"""A retry uses the credentials and the URL that the SDK's own retry would have used."""

import asyncio
import time
from itertools import count
from typing import override

import anthropic
import openai
import pytest

import keepturn
from tests.support.faults import TEXT_ANSWER
from tests.support.sdk_clients import (
    FAST_RETRIES,
    create_http_client,
    create_unwrapped_client,
    httpx,
    run_sdk_turn,
)


def create_azure_client(lab, is_async, **options):
    client_class = openai.AsyncAzureOpenAI if is_async else openai.AzureOpenAI
    return client_class(
        azure_endpoint=lab.url, api_version="1", http_client=create_http_client(is_async), **options
    )


def get_header_values(lab, header="authorization"):
    return [request.headers.get(header) for request in lab.requests]


@pytest.mark.parametrize("options", [{}, {"azure_deployment": "lab"}], ids=["per-call", "per-client"])
@pytest.mark.parametrize("script", ["404*9", "reset@100 404*9"])
def test_azure_model_fallback_changes_the_deployment(lab, is_async, options, script):
    def restore_lab(event):
        if event.action is keepturn.Action.SWITCH:
            lab.load("ok", TEXT_ANSWER)

    lab.load(script, TEXT_ANSWER)
    client = create_azure_client(lab, is_async, api_key="k", **options)
    client = keepturn.wrap(client, fallbacks=[{"model": "fallback"}], on_event=restore_lab, **FAST_RETRIES)
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text
    (request,) = lab.requests
    assert request.path.startswith("/openai/deployments/fallback/chat/completions")
    assert (request.body["model"], request.headers["api-key"]) == ("fallback", "k")


@pytest.mark.parametrize("script", ["503", "reset@100", "reset@100 429:0.1"])
def test_azure_token_provider_is_called_after_each_wait(lab, is_async, script):
    def get_token():
        return f"good-until-request-{len(lab.requests)}"

    async def get_token_async():
        await asyncio.sleep(0)
        return get_token()

    lab.load(script, TEXT_ANSWER)
    client = create_azure_client(
        lab, is_async, azure_ad_token_provider=get_token_async if is_async else get_token
    )
    assert run_sdk_turn("chat", keepturn.wrap(client, **FAST_RETRIES)).text == TEXT_ANSWER.text
    assert get_header_values(lab) == [
        f"Bearer good-until-request-{n}" for n in range(len(script.split()) + 1)
    ]


def test_failing_token_provider_does_not_end_the_request(lab, is_async):
    def get_token():
        if len(lab.requests) == 1:
            raise OSError("the same outage")
        return f"t{len(lab.requests)}"

    lab.load("reset@100 401", TEXT_ANSWER)
    client = keepturn.wrap(
        create_azure_client(lab, is_async, azure_ad_token_provider=get_token), **FAST_RETRIES
    )
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text
    assert get_header_values(lab) == ["Bearer t0", "Bearer t0", "Bearer t2"]


@pytest.mark.parametrize(
    ("script", "lifetime"),
    [("429:2", 2), ("reset@100 429:2", 2), ("401", None), ("reset@100 401", None)],
)
def test_anthropic_token_is_replaced_when_expired_or_rejected(lab, is_async, script, lifetime):
    def create_token(*, force_refresh=False):
        issued_at.append(time.monotonic())
        return anthropic.AccessToken(str(len(issued_at) - 1), lifetime and int(time.time()) + lifetime)

    issued_at = []
    lab.load(script, TEXT_ANSWER)
    client = create_unwrapped_client(
        "messages", lab.url, is_async=is_async, api_key=None, credentials=create_token
    )
    assert run_sdk_turn("messages", keepturn.wrap(client, **FAST_RETRIES)).text == TEXT_ANSWER.text
    assert len(lab.requests) == len(script.split()) + 1
    assert issued_at[int(get_header_values(lab)[-1].removeprefix("Bearer "))] > lab.requests[-2].time + (
        lifetime or 0
    )


def test_client_auth_signs_each_attempt(lab, protocol, is_async):
    class Signer(httpx.Auth):
        @override
        def auth_flow(self, request):
            request.headers["x-signature"] = str(next(nonces))
            yield request

    nonces = count()
    lab.load("503 reset@100 503", TEXT_ANSWER)
    client = create_unwrapped_client(
        protocol, lab.url, is_async=is_async, http_client=create_http_client(is_async, auth=Signer())
    )
    assert run_sdk_turn(protocol, keepturn.wrap(client, **FAST_RETRIES)).text == TEXT_ANSWER.text
    assert get_header_values(lab, "x-signature") == ["0", "1", "2", "3"]


def test_refreshed_token_is_not_sent_to_another_host(lab, fallback_lab, is_async):
    lab.load("404*", TEXT_ANSWER)
    fallback_lab.load("503 reset@100", TEXT_ANSWER)
    client = create_azure_client(lab, is_async, azure_ad_token_provider=lambda: "secret")
    client = keepturn.wrap(client, fallbacks=[{"upstream": f"{fallback_lab.url}/v1"}], **FAST_RETRIES)
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text
    assert get_header_values(fallback_lab) == [None] * 3
