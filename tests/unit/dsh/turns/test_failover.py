import pytest

from keepturn.dsh.turns.messages import RouteChange, SelectRouteParams, StepState
from keepturn.dsh.turns.recovery_service import RecoveryService
from keepturn.dsh.turns.route_history import find_primary
from keepturn.engine.recovery.state import RecoveryState
from keepturn.engine.settings import load_settings

FALLBACK = {"provider": "fallback", "model": "m1"}


@pytest.mark.parametrize(
    ("events", "proposed", "returns_to_primary"),
    [
        ("failover:a request:a step", "a", True),
        ("failover:a request:a failover:b step", "a", True),  # stopped before the second failover was made
        ("failover:a request:a step selection", "a", True),  # a model selection takes effect at the next step
        ("selection failover:a request:a step", "a", False),
        ("failover:a request:a selection step", "a", False),
        ("failover:a request:a step", "other", False),  # the SDK was restarted with another model
        ("failover:a request:a step request:main step request:a step", "a", False),
        ("failover:a request:a selection step failover:b request:b step", "b", True),
    ],
)
def test_primary_is_restored_unless_the_session_left_the_fallback_or_the_user_selected_a_model(
    events, proposed, returns_to_primary
):
    primary = {"provider": "p", "model": "main", "reasoningEffort": "low"}
    steps = (event.partition(":") for event in events.split())
    history = [RouteChange(kind, f"p/{model}", primary) for kind, _, model in steps]
    assert find_primary(history, {"provider": "p", "model": proposed}) == (
        primary if returns_to_primary else None
    )


def test_route_index_of_a_removed_fallback_is_reset_to_the_primary():
    primary = {"provider": "main", "model": "m0"}
    service = RecoveryService(
        load_settings({"fallbacks": [FALLBACK]}, {}), random_source=lambda: 0.5, clock=lambda: 0
    )
    result = service.select_route(
        SelectRouteParams(primary, StepState(primary, RecoveryState("id", route=2, has_selected_route=True)))
    )
    assert (result.config, result.state.recovery.route) == (primary, 0)
