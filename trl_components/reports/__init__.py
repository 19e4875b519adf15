"""Tables and figures over many runs, and the data behind them."""

from trl_components.reports.comparison import Report, compare
from trl_components.reports.curves import Curve
from trl_components.reports.sequences import Matrix
from trl_components.reports.statistics import (
    interquartile_mean,
    probability_of_improvement,
    stratified_interval,
)
from trl_components.reports.writing import write_report

__all__ = [
    "Curve",
    "Matrix",
    "Report",
    "compare",
    "interquartile_mean",
    "probability_of_improvement",
    "stratified_interval",
    "write_report",
]
