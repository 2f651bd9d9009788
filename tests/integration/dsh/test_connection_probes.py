from keepturn.lab import Lab
from tests.support.faults import TEXT_ANSWER


def test_probe_ends_the_wait_when_the_upstream_accepts_connections(start_host, lab):
    host = start_host({"connection_backoff": {"initial_delay_ms": 3_600_000}})
    lab.load(["outage:1@100"], TEXT_ANSWER)
    turn = host.run_turn()

    assert turn.texts == [TEXT_ANSWER.text]
    assert turn.retries[-1]["delayMs"] > 3_000_000  # only the probe can have ended this wait
    assert len(lab.requests) == 2


def test_probe_connects_to_the_proxy_when_one_is_configured(start_host):
    with Lab() as proxy:
        proxy.go_down(3600)
        settings = {"connection_backoff": {"initial_delay_ms": 3_600_000}}
        running = start_host(
            settings, url="http://upstream.invalid", env={"HTTP_PROXY": proxy.url}
        ).start_turn()
        running.wait_for_event("llm/retry")
        proxy.load([])
        running.wait_for_event("llm/retry-started")
        assert running.stop_turn().result.finish_reason in ("aborted", "completed", "error")
