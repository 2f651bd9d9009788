"""Prints result tables and goals as Markdown."""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil


@dataclass
class Goal:
    description: str
    value: float
    value_format: str
    """The format string for the value and its bound."""
    maximum: float | None = None
    minimum: float | None = None

    @property
    def is_met(self):
        return self.value <= self.maximum if self.minimum is None else self.value >= self.minimum

    @property
    def bound(self):
        comparison, limit = ("at most", self.maximum) if self.minimum is None else ("at least", self.minimum)
        return f"{comparison} {self.value_format.format(limit)}"


def print_table(title, headers, rows):
    print(f"\n### {title}\n")
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def print_goals(goals):
    rows = [
        (
            goal.description,
            goal.bound,
            goal.value_format.format(goal.value),
            "met" if goal.is_met else "**missed**",
        )
        for goal in goals
    ]
    print_table(
        f"Goals: {sum(1 for goal in goals if goal.is_met)} of {len(goals)} met",
        ("Metric", "Goal", "Measured", ""),
        rows,
    )


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("keepturn", "deepseek-harness-sdk", "openai", "anthropic", "aiohttp", "httpx2")
    return (
        f"{model[1] if model else platform.machine()}, {psutil.cpu_count()} cores, "
        f"Python {platform.python_version()}, {', '.join(f'{name} {version(name)}' for name in packages)}"
    )
