"""Filling in success rates of 0, for environments that mention success only when it happens."""

from dataclasses import astuple, replace

import numpy as np

from trl_components.reports.records import Series, StoredRun
from trl_components.runs.files.metrics import RETURN_BESIDE, failures


def counting_failures(seeds: list[StoredRun]) -> list[StoredRun]:
    """Once one seed has a success rate, every return of every seed has one beside it."""
    if seeds[0].is_foreign or "tasks" in seeds[0].config:  # Only some tasks may report success.
        return seeds
    rates = [x for x in RETURN_BESIDE if any(run.last(x) is not None for run in seeds)]
    return [_filled(run, rates) for run in seeds]


def _filled(run: StoredRun, rates: list[str]) -> StoredRun:
    series = {x: _at_each(run.series[RETURN_BESIDE[x]], run.series[x]) for x in rates}
    summary = run.summary and run.summary | failures(run.summary, rates)
    return replace(run, series=run.series | series, summary=summary)


def _at_each(returns: Series, rates: Series) -> Series:
    lacking = ~np.isin(returns.progress, rates.progress)
    zeros = replace(returns, values=np.zeros_like(returns.values))
    pairs = zip(astuple(rates), astuple(zeros), strict=True)
    joined = Series(*(np.append(known, others[lacking]) for known, others in pairs))
    order = np.argsort(joined.progress, kind="stable")
    return Series(*(column[order] for column in astuple(joined)))
