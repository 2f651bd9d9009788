"""`./dev soak`: seeded random faults through all three integrations. Exits with 1 on any violation."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.soak import dsh, wire

parser = argparse.ArgumentParser(prog="./dev soak")
parser.add_argument(
    "--requests", type=int, default=10_000, help="half through wrap(), half through the relay"
)
parser.add_argument("--turns", type=int, default=500, help="in the real DSH")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
    os.environ |= {
        "KEEPTURN_STATE_DIR": scratch_directory,
        "DSH_TELEMETRY_DISABLED": "1",
        "no_proxy": "127.0.0.1",
    }
    reports = [
        *([wire.run_soak(args.requests, args.seed, Path(scratch_directory))] if args.requests else []),
        *([dsh.run_soak(args.turns, args.seed, Path(scratch_directory))] if args.turns else []),
    ]
for report in reports:
    print(report)
sys.exit(any(report.violations for report in reports))
