from typing import Any

from duckopt.metrics.dispatch import metrics_for

__all__ = ["metrics_for"]


def MultiMetrics(*arguments: Any) -> Any:
    return metrics_for(*arguments[:3])
