"""Members as threads of the caller's process."""

import threading
import time
from collections.abc import Sequence

from hybridsched.runtime.groups.bells import Bell
from hybridsched.runtime.groups.links import ThreadLink
from hybridsched.runtime.groups.post import CALLER, Ended, Post
from hybridsched.runtime.groups.seating import Seat
from hybridsched.runtime.groups.serving import serve


class InProcess:
    def __init__(self) -> None:
        self.post = Post(CALLER, Bell())
        self._posts: list[Post] = []
        self._threads: list[threading.Thread] = []

    def start(self, name: str, seats: Sequence[Seat]) -> None:
        self._posts = [Post(rank, Bell()) for rank in range(len(seats))]
        links = {each.rank: ThreadLink(each) for each in (self.post, *self._posts)}
        for post in (self.post, *self._posts):
            post.links.update(links)
        for post, seat in zip(self._posts, seats):
            arguments = post, len(seats), seat.threads, seat.device.name
            label = f"hybridsched-{name}-{post.rank}"
            thread = threading.Thread(target=serve, name=label, args=arguments, daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self, patience_s: float) -> None:
        for post in self._posts:
            post.fail(Ended("the group has ended"))
        end_s = time.monotonic() + patience_s
        for thread in self._threads if patience_s else ():
            if thread is not threading.current_thread():
                thread.join(max(end_s - time.monotonic(), 0.0))
