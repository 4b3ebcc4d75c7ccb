"""Scoring the label check's verdicts."""

from benchmarks.support.results import Row

VERDICT_HEADER = ("clean sites called clean", "accused", "noisy sites found")


def verdict_counts(runs: list[Row], key: str) -> list[object]:
    """The cells under `VERDICT_HEADER`, for runs that hold each site's verdict under `key`."""
    of_clean = []
    of_noisy = []
    for run in runs:
        for site, verdict in run[key].items():
            if site in run["noisy_sites"]:
                of_noisy.append(verdict)
            else:
                of_clean.append(verdict)
    return [
        f"{of_clean.count('clean')} of {len(of_clean)}",
        of_clean.count("noisy"),
        f"{of_noisy.count('noisy')} of {len(of_noisy)}",
    ]
