import html
from urllib.parse import quote

import pytest

from keepturn.engine import settings
from keepturn.relay.config import Route
from keepturn.relay.keys import KeyMasker, redact_url

KEY = "sk-held/by+the&relay=0123456789"
ENCODED_KEY = quote(KEY, safe="")


def create_masker(query, **environ):
    fallbacks = [{"keyEnv": name} for name in environ]
    return KeyMasker(
        Route("", f"http://a.invalid?{query}", settings.load_settings({"fallbacks": fallbacks}, {})), environ
    )


@pytest.mark.parametrize(
    "echoed",
    [
        ENCODED_KEY.lower(),
        quote(ENCODED_KEY),
        html.escape(KEY),
        KEY.replace("+", " "),
        KEY.replace("/", "\\/").replace("=", "\\u003d"),
        KEY.replace("/", "\\\\\\/"),
        KEY[:20],
        KEY.upper(),
        quote(quote(ENCODED_KEY)),
        "".join(f"%{byte:02X}" for byte in KEY.encode()),
        "".join(f"\\u{byte:04x}" for byte in KEY.encode()),
        "".join(f"&#{byte};" for byte in KEY.encode()),
    ],
)
def test_escaped_or_truncated_key_is_masked(echoed):
    assert create_masker("", FALLBACK_KEY=KEY).mask_bytes(f'\\"{echoed}\\"'.encode()) == b'\\"***\\"'


def test_keys_with_a_common_prefix_are_each_masked_completely():
    first, second = "sk-the-same-long-start-AAAAAAAAAA", "sk-the-same-long-start-BBBBBB"
    assert create_masker("", A=first, B=second).mask_bytes(f"{second} {first}".encode()) == b"*** ***"


def test_public_or_short_query_values_are_not_keys():
    assert not create_masker("api-version=2024-10-21&alt=sse&stream=false&v=1")


@pytest.mark.parametrize(
    "path",
    [
        "/v1/openai",
        "/api/anthropic",
        "/OpenAI/v1beta1/compatible-mode/openai-compatible",
        "/backend-api/codex",
        "/serving-endpoints/gpt-4o/google-ai-studio/token",
        "/openai/deployments/gpt-5.1-2026-04-14",
        "/v1/locations/us-central1/publishers/anthropic/models/claude-opus-4-1@20250805",
    ],
)
def test_ordinary_path_segments_are_not_keys(path):
    url = f"https://a.invalid{path}"
    assert not KeyMasker(Route("", url, settings.load_settings({}, {})), {})
    assert redact_url(url) == url


@pytest.mark.parametrize("template", ["{}", "token={}", "user:{}", "v1;auth={}"])
@pytest.mark.parametrize(
    "key",
    [
        "sk-ant-api03-Ab1",
        "hunter2",
        "0123456789abcdef0123456789abcdef",
        "6f1c2d3e-aaaa-bbbb-cccc-ddddeeeeffff",
        "AbCdEfGh",
        "qzkxwpvnrtbdmfhj",
        "correct-horse-battery-staple",
        "sk-live",
        "my-secret",
    ],
)
def test_path_key_is_masked_with_or_without_its_path(key, template):
    url = f"https://a.invalid/openai/{template.format(key)}/v1"
    masker = KeyMasker(Route("", url, settings.load_settings({}, {})), {})
    assert masker.mask_text(f"Unknown openai key {key}.") == "Unknown openai key ***."
    assert masker.mask_text(url) == redact_url(f"{url}?a=1") == "https://a.invalid/openai/***/v1"
