"""Error responses, with the messages that real providers and relays send."""

from typing import NamedTuple


class ErrorResponse(NamedTuple):
    status: int
    kind: str
    """Anthropic's `error.type`, or "html" for a web page."""
    code: str | None
    """OpenAI's `error.code`."""
    message: str


_CONTEXT_OVERFLOW_MESSAGE = (
    "This model's maximum context length is 131072 tokens. However, you requested 206134 tokens. "
    "Please reduce the length of the messages."
)
_HTML_PAGE = "<!DOCTYPE html>\n<html><head><title>{0}</title></head><body><h1>{0}</h1></body></html>\n"

OVERLOADED = ErrorResponse(529, "overloaded_error", "server_is_overloaded", "Overloaded")

NAMED_FAILURES = {
    "html-502": ErrorResponse(502, "html", None, _HTML_PAGE.format("502 Bad Gateway")),
    "html-200": ErrorResponse(200, "html", None, _HTML_PAGE.format("Just a moment...")),
    "error-200": OVERLOADED._replace(status=200),
    "overflow": ErrorResponse(
        400, "invalid_request_error", "context_length_exceeded", _CONTEXT_OVERFLOW_MESSAGE
    ),
    "overflow-502": ErrorResponse(
        502, "api_error", None, "Your input exceeds the context window of this model."
    ),
    "quota-403": ErrorResponse(403, "one_api_error", "insufficient_user_quota", "user quota is not enough"),
    "passing-400": ErrorResponse(400, "1234", "1234", "网络错误，请稍后重试"),
}

_BY_STATUS = {
    failure.status: failure
    for failure in (
        ErrorResponse(400, "invalid_request_error", "invalid_value", "Invalid value for 'temperature'."),
        ErrorResponse(401, "authentication_error", "invalid_api_key", "Incorrect API key provided."),
        ErrorResponse(402, "billing_error", None, "Insufficient Balance"),
        ErrorResponse(
            403, "permission_error", None, "Your API key does not have permission to use this resource."
        ),
        ErrorResponse(404, "not_found_error", None, "The requested resource could not be found."),
        ErrorResponse(408, "timeout_error", None, "Request timed out."),
        ErrorResponse(413, "request_too_large", None, "Request exceeds the maximum allowed number of bytes."),
        ErrorResponse(429, "rate_limit_error", "rate_limit_exceeded", "Rate limit reached. Try again later."),
        ErrorResponse(503, "api_error", None, "Service temporarily unavailable."),
        ErrorResponse(504, "timeout_error", None, "Gateway timeout."),
        OVERLOADED,
    )
}


def get_failure(name: str) -> ErrorResponse:
    if name in NAMED_FAILURES:
        return NAMED_FAILURES[name]
    status = int(name)
    if status >= 500:
        return _BY_STATUS.get(status, ErrorResponse(status, "api_error", None, "Internal server error"))
    return _BY_STATUS.get(status, build_rejection("The request was refused.", status=status))


def build_rejection(message: str, code: str | None = None, status: int = 400) -> ErrorResponse:
    return ErrorResponse(status, "invalid_request_error", code, message)
