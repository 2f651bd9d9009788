"""CPU time and memory of a process tree, and interleaved sampling."""

import time
from contextlib import suppress
from statistics import median


def list_process_tree(process):
    return [process, *process.children(recursive=True)]


def get_cpu_seconds(processes):
    """Read each process's CPU clock, because `cpu_times()` has a resolution of only 10 ms."""
    total = 0
    for process in processes:
        with suppress(OSError):  # it has exited
            total += time.clock_gettime(~process.pid << 3 | 2)  # what clock_getcpuclockid() returns
    return total


def get_rss_megabytes(process):
    return sum(member.memory_info().rss for member in list_process_tree(process)) / 1e6


def get_idle_cpu_seconds(process, interval=0.02):
    """Return the CPU time once the process tree is idle, so that deferred work is included."""
    processes = list_process_tree(process)
    current = get_cpu_seconds(processes)
    for _ in range(500):
        time.sleep(interval)
        previous, current = current, get_cpu_seconds(processes)
        if current - previous < interval / 10:
            break
    return current


def collect_interleaved_samples(names, repeats, measure):
    """Return the samples for each name. The order reverses each round, to cancel out drift."""
    samples = {name: [] for name in names}
    for repeat in range(repeats):
        for name in list(samples)[:: -1 if repeat % 2 else 1]:
            samples[name].append(measure(name))
    return samples


def measure_medians(names, repeats, measure):
    return {
        name: median(samples)
        for name, samples in collect_interleaved_samples(names, repeats, measure).items()
    }


def compute_relative_overhead(samples, baselines):
    """Return the median fraction by which a sample exceeds its paired baseline."""
    return median(sample / baseline for sample, baseline in zip(samples, baselines, strict=True)) - 1


def compute_absolute_overhead(samples, baselines):
    """Return the median difference between a sample and its paired baseline."""
    return median(sample - baseline for sample, baseline in zip(samples, baselines, strict=True))
