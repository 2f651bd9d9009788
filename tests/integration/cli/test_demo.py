import subprocess
import sys

import pytest


@pytest.mark.parametrize(("flags", "baseline_name"), [([], "Stock DSH"), (["--no-dsh"], "Plain client")])
def test_demo_turn_finishes_with_keepturn_and_fails_without_it(flags, baseline_name):
    command = [sys.executable, "-X", "utf8", "-m", "keepturn", "demo", *flags]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    output = " ".join(result.stdout.split())
    assert output.count("resuming now") == 3
    assert f"Keepturn {baseline_name} Turn finished failed" in output
    assert "story.md complete and exact not written" in output
