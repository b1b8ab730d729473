"""What all pages share: cards of HTML panels and plots, live updates and the cancel button."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from bokeh.core.properties import validate
from bokeh.document import Document
from bokeh.events import ConnectionLost, DocumentReady
from bokeh.models import ColumnDataSource, CustomJS
from distributed import Scheduler
from distributed.dashboard.components.scheduler import BOKEH_THEME

from hybridsched.errors import InputError
from hybridsched.runtime.display.colours import Colours
from hybridsched.service import access
from hybridsched.service.dashboard import markup

if TYPE_CHECKING:
    from hybridsched.service.jobs import Jobs

REFRESH_S = 0.5
_REST_PER_WORK, _LONGEST_REST_S = 20, 60.0  # a huge job is drawn less often: 5% of a core


@dataclass(frozen=True)
class Site:
    scheduler: Scheduler
    jobs: "Jobs"
    colours: Colours


@dataclass(frozen=True)
class Card:
    """A panel, which is a macro of panels.html, above an optional plot."""

    panel: str
    title: str = ""
    plot: Any = None
    width: int = 12
    """In twelfths of the page."""


class Page:
    """One for each browser tab."""

    path: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, site: Site, document: Document) -> None:
        self.site = site
        self._document = cast(Any, document)  # its annotations leave out coroutine callbacks
        self._session = self._document.session_context
        self.viewer = access.viewer_of(self._session.request.headers)
        self._panels = ColumnDataSource(name="panels")
        self._due = 0.0

    @classmethod
    def opener(cls, site: Site) -> Callable[[Scheduler, dict[str, Any], Document], None]:
        return lambda _, navigation, document: cls(site, document)._open(navigation)

    def cards(self) -> Sequence[Card]:
        """Called once, before the first update."""
        raise NotImplementedError

    def update(self) -> None:
        """Show what is at hand."""
        raise NotImplementedError

    async def study(self) -> None:
        """Show what has to be waited for."""

    def study_soon(self) -> None:
        self._due = 0.0

    def argument(self, name: str) -> str | None:
        values = self._session.request.arguments.get(name)
        return values[0].decode(errors="replace") if values else None

    def show(self, panel: str, **values: Any) -> None:
        html = [markup.panel(panel, **values)]
        if self._panels.data.get(panel) != html:
            self._panels.data[panel] = html

    def _open(self, navigation: dict[str, Any]) -> None:
        document, cards = self._document, self.cards()
        self.show("tabs", current=self.path, id=self.argument("id"))
        self.update()
        for card in cards:
            if card.plot is not None:
                card.plot.name = card.panel
                document.add_root(card.plot)
        document.add_root(self._panels)
        self._panels.on_change("tags", self._on_cancel)
        self._panels.js_on_change("data", CustomJS(code="hybridsched.paint(cb_obj)"))
        connect = CustomJS(args={"panels": self._panels}, code="hybridsched.connect(panels)")
        document.js_on_event(DocumentReady, connect)
        document.js_on_event(ConnectionLost, CustomJS(code="hybridsched.awaitService()"))
        document.config.reconnect_session = False  # a restarted service cannot know the session
        document.on_event(DocumentReady, lambda _: document.add_next_tick_callback(self._refresh))
        document.add_periodic_callback(self._refresh, int(REFRESH_S * 1000))
        document.title, document.theme = f"Dask: {self.title}", BOKEH_THEME
        document.template = markup.FRAME
        first = {name: html[0] for name, html in self._panels.data.items()}
        document.template_variables.update(navigation, cards=cards, panels=first)

    async def _refresh(self) -> None:
        if not self._session.session.connection_count:  # it outlives its tab by some seconds
            return
        with validate(False):
            self.update()
        if (started := time.monotonic()) >= self._due:
            used_s = time.process_time()
            await self.study()
            # Either clock also counts others: the first other processes, the second other threads.
            work_s = min(time.monotonic() - started, time.process_time() - used_s)
            self._due = started + min(_REST_PER_WORK * work_s, _LONGEST_REST_S)

    def _on_cancel(self, attr: str, old: list[Any], new: list[Any]) -> None:
        if new and isinstance(new[0], str):
            self._document.add_next_tick_callback(functools.partial(self._cancel, new[0]))

    async def _cancel(self, job_id: str) -> None:
        with contextlib.suppress(InputError):
            await self.site.jobs.cancel(self.viewer, job_id)
        self.update()
