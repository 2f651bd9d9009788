"""The outcomes, violations and resource growth of a soak run."""

from collections import Counter, defaultdict

ALLOWED_GROWTH = {"MB": 12, "sockets": 40, "threads": 4, "processes": 0}
"""Relative to the end of the warm-up. Pools and allocators vary by about this much."""


class SoakReport:
    def __init__(self, title):
        self.title = title
        self.outcomes = Counter()
        self.violations = []
        self._samples = defaultdict(list)

    def sample_resources(self, name, process, units=ALLOWED_GROWTH):
        usage = {
            "MB": round(process.memory_info().rss / 1e6),
            "sockets": len(process.net_connections("all")),
            "threads": process.num_threads(),
            "processes": len(process.children(recursive=True)),
        }
        for unit in units:
            self._samples[name, unit].append(usage[unit])

    def check_totals(self, min_complete):
        """Check resource growth, and that at least `min_complete` requests completed."""
        complete_count = sum(
            count for outcome, count in self.outcomes.items() if outcome.endswith("complete")
        )
        if complete_count < min_complete:
            self.violations.append(f"only {complete_count} completed, but the minimum is {min_complete:.0f}")
        for (name, unit), (baseline, last) in self._get_growth().items():
            if last - baseline > ALLOWED_GROWTH[unit]:
                self.violations.append(f"{name} grew from {baseline} to {last} {unit}")
        return self

    def _get_growth(self):
        return {key: (values[len(values) // 4], values[-1]) for key, values in self._samples.items()}

    def __str__(self):
        lines = [f"{count:7,} {outcome}" for outcome, count in sorted(self.outcomes.items())]
        lines += [
            f"{name}: {baseline} -> {last} {unit}"
            for (name, unit), (baseline, last) in self._get_growth().items()
        ]
        lines += [f"VIOLATION: {violation}" for violation in self.violations] or ["no violations"]
        return "\n  ".join([self.title, *lines])
