"""The time from the start of a process to its first line of output."""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import measure_medians
from benchmarks.report import Goal, print_table
from keepturn.dsh.sidecar import PROTOCOL

CONFIGURE_REQUEST = json.dumps({"id": 1, "op": "configure", "args": {"protocol": PROTOCOL, "settings": {}}})
COMMANDS = {  # the command, its input, and the expected prefix of its output
    "Python alone": ([sys.executable, "-c", "print('ok')"], "", "ok"),
    "`keepturn --help`": ([Path(sys.executable).with_name("keepturn"), "--help"], "", "usage: keepturn"),
    "The sidecar's first response": (
        [sys.executable, "-P", "-m", "keepturn.dsh.sidecar"],
        f"{CONFIGURE_REQUEST}\n",
        '{"id":1,"value"',
    ),
}


def measure_startup_ms(name):
    command, stdin_text, expected = COMMANDS[name]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(stdin_text, end="", file=process.stdin, flush=True)
        output = process.stdout.readline()
        elapsed = time.perf_counter() - start_time
        process.communicate()
    assert output.startswith(expected), output
    return elapsed * 1000


def run_benchmark(home):
    times = measure_medians(COMMANDS, 15, measure_startup_ms)
    print_table("Start-up", ("", "ms"), [(name, f"{elapsed:.0f}") for name, elapsed in times.items()])
    for name in list(COMMANDS)[1:]:
        yield Goal(name, times[name], "{:.0f} ms", maximum=150)
