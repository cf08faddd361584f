"""The Training page of Dask's dashboard, which the scheduler draws from the events of fits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dask_strata.graphs import events
from dask_strata.graphs.private_distributed import add_dashboard_page
from dask_strata.graphs.run import current_client

logger = logging.getLogger(__name__)
MOST_FITS = 4


@contextmanager
def on_dashboard() -> Iterator[None]:
    """Give the dashboard its page, if there is a client, once the block's fit is training."""
    waiting = [client] if (client := current_client()) is not None else []

    def listener(event: events.Event) -> None:
        if "loss" in event and waiting:
            try:
                waiting.pop().run_on_scheduler(_add_page)
            except Exception as error:
                logger.info("The dashboard has no Training page: %r", error)

    with events.listening(listener):
        yield


def _add_page(dask_scheduler: Any) -> None:
    add_dashboard_page(dask_scheduler, "training", lambda: _page(dask_scheduler))


def _page(scheduler: Any) -> str:
    from dask_strata.pipelines.views.markup import page
    from dask_strata.pipelines.views.training import live_view

    fits: dict[str, list[events.Event]] = {}
    for _, event in scheduler.get_events(events.TOPIC):
        if "fit" in event:
            fits.setdefault(event["fit"], []).append(event)
    views = []
    for name, own in list(fits.items())[::-1][:MOST_FITS]:
        status = f"Fit {name}: {own[-1].get('stop_reason', own[-1]['stage'])}"
        views.append(live_view([event for event in own if "loss" in event], [], status))
    return page("Training", *views)
