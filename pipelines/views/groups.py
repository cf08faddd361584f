"""Some groups of a summary by group, with their names, and as an HTML table."""

import numpy as np
from markupsafe import Markup

from dask_strata.pipelines.views.distributions import FIGURES, figure_rows
from dask_strata.pipelines.views.markup import table, tag
from dask_strata.pipelines.views.text import key_text, shortened
from dask_strata.sketches.groups.summary import GroupSummary


def largest_groups(summary: GroupSummary, most: int) -> GroupSummary:
    """Those with the most rows, in the order of their keys."""
    largest = np.argsort(-summary.row_counts.rows, kind="stable")[:most]
    return summary.take(np.arange(len(summary.names)), np.sort(largest))


def group_titles(summary: GroupSummary) -> list[str]:
    return [shortened(", ".join(map(key_text, key)), 36) for key in summary.index]


def group_table(summary: GroupSummary, most: int, hint: str) -> Markup:
    """At most `most` rows: the first columns of the largest groups."""
    if not summary.n_groups:
        return Markup()
    height = min(summary.n_groups, max(most // len(summary.names), min(most, 4)))
    width = min(len(summary.names), most // height)
    part = largest_groups(summary.take(np.arange(width)), height)
    figures = list(figure_rows(part))
    rows = (
        [*map(key_text, key), str(name), *figures[column * height + group]]
        for group, key in enumerate(part.index)
        for column, name in enumerate(part.names)
    )
    header = [*(shortened(key.name) for key in summary.by), "column", *FIGURES]
    whole = table(header, rows, summary.n_groups * len(summary.names) - height * width, hint)
    if height == summary.n_groups:
        return whole
    return tag("p", f"The {height:,} groups with the most rows:") + whole
