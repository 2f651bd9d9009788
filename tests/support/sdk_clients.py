"""Creates official SDK clients, runs one turn, and returns the result in one form for all protocols."""

import asyncio
import json
from dataclasses import dataclass

import anthropic
import openai

import keepturn
from keepturn.sdk.http_library import find_http_library

PROTOCOLS = ("chat", "messages", "responses")
SDK_ERRORS = (openai.APIError, anthropic.APIError)
FAST_RETRIES = {"request_backoff": {"initial_delay_ms": 5, "max_delay_ms": 20}}
USER_MESSAGE = {"role": "user", "content": "Hello"}
_SCHEMA = {"type": "object", "properties": {"file_path": {"type": "string"}}}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "write", "parameters": _SCHEMA, "strict": True}}],
    "messages": [{"name": "write", "input_schema": _SCHEMA}],
    "responses": [{"type": "function", "name": "write", "parameters": _SCHEMA}],
}
httpx = find_http_library(openai.DefaultHttpxClient)
"""httpx2 or httpx, whichever the installed SDKs run on."""
_TLS_CONTEXT = httpx.create_ssl_context()


@dataclass
class SdkResult:
    text: str
    reasoning: str
    calls: list
    finish_reason: str
    next_messages: list
    """The messages to append to the history for the next turn: this answer, and a result for each call."""
    raw: object


def create_http_client(is_async, **options):
    """Return a client on the shared TLS context, because loading certificates would dominate each test."""
    return (httpx.AsyncClient if is_async else httpx.Client)(verify=_TLS_CONTEXT, **options)


def create_unwrapped_client(protocol, url, *, is_async=False, **options):
    if protocol == "messages":
        client_class = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    else:
        client_class = openai.AsyncOpenAI if is_async else openai.OpenAI
    options.setdefault("http_client", create_http_client(is_async))
    base_url = url if protocol == "messages" else f"{url}/v1"
    return client_class(base_url=base_url, **{"api_key": "primary-key"} | options)


def create_wrapped_client(protocol, url, *, is_async=False, **settings):
    return keepturn.wrap(create_unwrapped_client(protocol, url, is_async=is_async), **FAST_RETRIES | settings)


def prepare_sdk_call(protocol, client, history=(USER_MESSAGE,), **extra):
    """Return the SDK resource for `protocol` and the arguments of its `create` or `stream` method."""
    if protocol == "responses":
        return client.responses, {"model": "lab", "input": list(history)} | extra
    arguments = {"model": "lab", "messages": list(history)}
    if protocol == "chat":
        return client.chat.completions, arguments | extra
    return client.messages, arguments | {"max_tokens": 8000} | extra


def run_sdk_turn(protocol, client, history=(USER_MESSAGE,), *, stream=True, **extra):
    resource, arguments = prepare_sdk_call(protocol, client, history, **extra)
    final_method = {"chat": "get_final_completion", "messages": "get_final_message"}.get(
        protocol, "get_final_response"
    )

    async def run_async():
        async with client:
            if not stream:
                return await resource.create(**arguments)
            async with resource.stream(**arguments) as events:
                return await getattr(events, final_method)()

    if isinstance(client, openai.AsyncOpenAI | anthropic.AsyncAnthropic):
        return _CONVERTERS[protocol](asyncio.run(run_async()))
    if not stream:
        return _CONVERTERS[protocol](resource.create(**arguments))
    with resource.stream(**arguments) as events:
        for event in events:
            if event.type == "response.incomplete":
                return _CONVERTERS[protocol](event.response)
        if protocol == "chat":  # get_final_completion() raises at the token limit
            return _convert_completion(events.current_completion_snapshot)
        return _CONVERTERS[protocol](getattr(events, final_method)())


def run_unwrapped_turn(url, protocol, history=(USER_MESSAGE,), *, max_tokens=4000, **extra):
    """Run one turn with neither `wrap()` nor the SDK's own retries."""
    extra["max_output_tokens" if protocol == "responses" else "max_tokens"] = max_tokens
    with create_unwrapped_client(protocol, url, max_retries=0) as client:
        return run_sdk_turn(protocol, client, history, **extra)


def _convert_completion(completion):
    message = completion.choices[0].message
    calls = message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
    return SdkResult(
        message.content or "",
        getattr(message, "reasoning_content", None) or "",
        [(call.function.name, json.loads(call.function.arguments or "{}")) for call in calls],
        completion.choices[0].finish_reason,
        [_dump_model(message), *results],
        completion,
    )


def _convert_message(message):
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    return SdkResult(
        "".join(block.text for block in message.content if block.type == "text"),
        "".join(block.thinking for block in message.content if block.type == "thinking"),
        [(call.name, call.input) for call in calls],
        message.stop_reason,
        [
            {"role": "assistant", "content": list(map(_dump_model, message.content))},
            {"role": "user", "content": results or "Go on"},
        ],
        message,
    )


def _convert_response(response):
    calls = [item for item in response.output if item.type in ("function_call", "custom_tool_call")]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    return SdkResult(
        response.output_text,
        "".join(part.text for item in response.output if item.type == "reasoning" for part in item.summary),
        [
            (call.name, json.loads(call.arguments or "{}") if call.type == "function_call" else call.input)
            for call in calls
        ],
        response.status,
        [*map(_dump_model, response.output), *results],
        response,
    )


def _dump_model(model):
    return model.model_dump(mode="json", exclude_none=True, warnings=False)


_CONVERTERS = {"chat": _convert_completion, "messages": _convert_message, "responses": _convert_response}


def get_expected_calls(answer):
    return [(call.name, call.arguments) for call in answer.tool_calls]
