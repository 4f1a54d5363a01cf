"""How hard Hypothesis tries.

By default every run tries the same few examples. `FUZZ=100 pytest tests/fuzz --timeout 0` tries a
hundred times as many, new ones each time, and fails an example that takes over ten seconds.
"""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings

SCALE = int(os.environ.get("FUZZ", "0"))

# Its caches would go into the working directory.
os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(Path.home() / ".cache/hypothesis"))


def effort(num_examples):
    return settings(
        max_examples=num_examples * (SCALE or 1),
        derandomize=not SCALE,
        deadline=10_000 if SCALE else None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
