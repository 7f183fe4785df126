"""Summarizes the samples of one workload over several rounds."""

import statistics
from typing import Any

# Values by unit. The first is the primary metric.
Sample = dict[str, float]
Row = dict[str, Any]


def summarize_samples(samples: list[Sample | str]) -> Row:
    """Returns the median of each value. A string is an error message, and fails the whole row."""
    if failures := [sample for sample in samples if isinstance(sample, str)]:
        return {"rounds": samples, "failed": failures[0]}
    valid_samples = [sample for sample in samples if not isinstance(sample, str)]
    medians = {unit: statistics.median(sample[unit] for sample in valid_samples) for unit in valid_samples[0]}
    return {"rounds": samples, "median": medians}


def format_row(row: Row) -> str:
    """Returns the medians, and the range of the primary metric as a fraction of its median."""
    if "failed" in row:
        return f"FAILED: {row['failed']}"
    cells = [f"{value:>7,.{0 if value >= 100 else 2}f} {unit}" for unit, value in row["median"].items()]
    unit, median = next(iter(row["median"].items()))
    values = [sample[unit] for sample in row["rounds"]]
    if len(values) > 1:
        cells.append(f" spread {(max(values) - min(values)) / median:.0%}")
    return " ".join(cells)
