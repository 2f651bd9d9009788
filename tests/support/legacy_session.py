"""A turn as the first release logged it, with continuation prompts as retracted messages."""

POSITION = {"turn": 2, "step": 1}
LEGACY_ANSWER = "This answer was cut in two and then met its limit, but it is whole."


def build_message(role, text, **source):
    content = [{"type": "text", "text": text}] if text else []
    return {"id": f"{role}-{len(text)}", "role": role, "content": content, "source": source}


def append_legacy_turn(events):
    """An edit for `copy_session`. Appends a turn with a resume, a continuation and a failover."""
    header = next(event["data"]["header"] for event in events if event["type"] == "request/header")
    primary, time = header["config"], events[-1]["time"]

    def append_event(kind, data, **intent):
        events.append(
            {"type": kind, "seq": (seq := events[-1]["seq"] + 1), "time": time, "data": data, **intent}
        )
        return seq

    def build_stream(text, reason):
        run = {"type": "text-chunks", "time0": time, "index": 0, "dt": [], "texts": [text]}
        return ([run] if text else []) + [
            {"type": "chunk", "time": time, "chunk": {"type": "finish", "reason": reason}}
        ]

    def append_failed_attempt(text, failure, action, text_length, **metadata):
        append_event(
            "assistant/attempt",
            POSITION | {"stream": build_stream(text, {"kind": "error", "failure": failure})},
        )
        retry = POSITION | {"retryId": action, "retry": 1}
        chain = {
            "provider": primary["provider"],
            "policyKey": f"keepturn:0a1b2c3d:{action}",
            "mode": "always",
        }
        metadata |= {"action": action, "keptText": text_length, "keptReasoning": 0}
        append_event("llm/retry", retry | chain | {"delayMs": 0, "failure": failure, "keepturn": metadata})
        append_event("llm/retry-started", retry)
        prompt = build_message("user", f"Go on from {action}.", kind="keepturn", prompt="resume")
        seq = append_event("user/message", prompt, surfaceOp="append")
        retraction = build_message("developer", "", kind="keepturn", prompt="retraction") | {
            "id": f"retraction-{seq}"
        }
        surface_op = {"op": "replace", "startSeq": seq, "endSeq": seq}
        append_event(
            "developer/message",
            POSITION | {"message": retraction},
            surfaceOp=surface_op,
            sourceEventSeqs=[seq],
        )

    append_event("turn/start", {"turn": 2})
    append_event("step/start", POSITION)
    append_event("user/message", build_message("user", "Tell me.", kind="user"), surfaceOp="append")
    append_failed_attempt(LEGACY_ANSWER[:30], {"code": "TRANSPORT", "message": "terminated"}, "resume", 30)
    append_failed_attempt(
        LEGACY_ANSWER[:51], {"code": "OUTPUT_LIMIT", "message": "At the limit."}, "continue", 51
    )
    append_failed_attempt(
        "", {"code": "AUTH", "message": "No.", "status": 401}, "switch", 51, to="gone/m1", primary=primary
    )
    fallback_header = {"tools": header["tools"], "config": {"provider": "gone", "model": "m1"}}
    append_event("request/header", {"header": fallback_header, "reason": "change"})
    answer = build_message("assistant", LEGACY_ANSWER, kind="model", provider="gone", model="m1")
    append_event(
        "assistant/message",
        POSITION | {"message": answer, "stream": build_stream(LEGACY_ANSWER, {"kind": "stop"})},
        surfaceOp="append",
    )
    append_event("step/end", POSITION)
    append_event("turn/end", {"turn": 2, "reason": {"kind": "completed"}})
    return events
