"""Our pages in Dask's dashboard."""

import logging
from typing import TYPE_CHECKING

from bokeh.protocol.exceptions import ProtocolError
from distributed import Scheduler
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables
from tornado.ioloop import IOLoop

from hybridsched.runtime.display.colours import Colours
from hybridsched.service.dashboard.devices import DevicesPage
from hybridsched.service.dashboard.job import JobPage, PredictionsPage, RoutesPage, TimelinePage
from hybridsched.service.dashboard.job_list import JobsPage
from hybridsched.service.dashboard.page import Site

if TYPE_CHECKING:
    from hybridsched.service.jobs import Jobs

_IN_BAR = (JobsPage, DevicesPage)  # with more, Dask's bar wraps on a laptop's screen
_IN_MENU = (JobPage, TimelinePage, PredictionsPage, RoutesPage)


def install(scheduler: Scheduler, jobs: "Jobs") -> None:
    """On the scheduler's loop, under the Dask configuration with which it was made."""
    navigation = template_variables(scheduler)  # memoised: this scheduler's pages share its lists
    navigation["pages"][:0] = [page.path for page in _IN_BAR]
    navigation["plots"][:0] = [{"url": page.path, "name": page.title} for page in _IN_MENU]
    site = Site(scheduler, jobs, Colours())
    pages = {f"/{page.path}": page.opener(site) for page in (*_IN_BAR, *_IN_MENU)}
    application = BokehApplication(pages, scheduler, template_variables=navigation)
    # Unsigned sessions would let a browser name its own user.
    others = scheduler.http_application.applications
    assert application.sign_sessions or not any(getattr(x, "sign_sessions", 0) for x in others)
    scheduler.http_application.add_application(application)
    application.initialize(IOLoop.current())
    application.start()
    logging.getLogger("tornado.application").addFilter(_is_news)
    logging.getLogger("bokeh.server.views.ws").setLevel(logging.CRITICAL)


def _is_news(record: logging.LogRecord) -> bool:
    """Pages left open from before a restart ask for their sessions, and are refused."""
    return not (record.exc_info and isinstance(record.exc_info[1], ProtocolError))
