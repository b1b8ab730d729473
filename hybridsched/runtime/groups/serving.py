"""The life of a member: it runs the caller's commands until the group ends."""

import contextlib
import traceback
from typing import Any

from hybridsched.errors import ClusterError
from hybridsched.runtime.groups.member import Member
from hybridsched.runtime.groups.post import (
    CALLER,
    COMMAND,
    FAILURE,
    REPLY,
    Ended,
    Frames,
    Post,
    frames_of,
    value_of,
)
from hybridsched.runtime.machine import CPU, this_machine


def serve(post: Post, size: int, threads: int, device: str) -> None:
    """`device` is this process's name for it. A failure is reported, and never raised."""
    with contextlib.ExitStack() as stack:
        stack.callback(post.clear)
        try:
            dock = None
            if device != CPU:
                from hybridsched.backends.gpu.groups import docked

                dock = stack.enter_context(docked(this_machine().gpu(device).card))
            member = Member(post, size, threads, dock)
            stack.callback(member._leave)
            member._meet()
            post.send(CALLER, REPLY, None)
            while True:
                _obey(member, post)
        except BaseException as error:
            _report(post, error)
        post.failure = Ended("the group has ended")  # without a traceback, which keeps arrays


def frames_of_any(value: Any) -> Frames:
    """Also of functions and classes that the other side cannot import."""
    import cloudpickle

    return frames_of(value, cloudpickle.dumps)


def _obey(member: Member, post: Post) -> None:
    function, arguments, keywords = post.receive(post.expect(CALLER, COMMAND))
    result = function(member, *arguments, **keywords)
    member._settle()
    if not post.links[CALLER].is_direct:
        try:
            result = frames_of_any(result)
        except Exception as error:  # each object that resists has its own way to say so
            raise ClusterError(f"the result cannot be sent back: {error}") from None
    post.send_body(CALLER, REPLY, result)


def _report(post: Post, error: BaseException) -> None:
    """It then stays until the caller has ended the group, so that no peer blames its absence."""
    if post.failure is not None:
        return
    with contextlib.suppress(Exception):
        post.send_body(CALLER, FAILURE, _as_letter(error, post))
        while post.failure is None:
            post.collect(0.5)
            post.watch()
    post.fail(Ended("the group has failed"))


def _as_letter(error: BaseException, post: Post) -> Any:
    note = f"raised by member {post.rank} of the group"
    place = "".join(traceback.format_tb(error.__traceback__)[2:]).rstrip()
    if not isinstance(error, Exception):
        error = ClusterError(f"{error!r} was {note}")
    if post.links[CALLER].is_direct:
        error.add_note(note)
        return error
    try:
        error = value_of(frames_of_any(error))
    except Exception:  # each object that resists has its own way to say so
        error = ClusterError(f"{type(error).__name__}: {error}")
    error.add_note(f"{note}, at:\n{place}")
    return frames_of_any(error)
