"""A connection that runs the jobs of many owners, as a service does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hybridsched.runtime import roster
from hybridsched.runtime.connection import Connection
from hybridsched.runtime.jobs.job import Job
from hybridsched.runtime.jobs.recipe import Recipe
from hybridsched.runtime.jobs.submission import Submission
from hybridsched.runtime.jobs.terms import Terms
from hybridsched.runtime.request import Options, Paths
from hybridsched.scheduling.feedback import Ledger
from hybridsched.scheduling.shares import Shares


class Host(Connection):
    """Jobs start with the `members` of the last roll call, and hear of changes as they run."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._facilities = replace(self._facilities, brief_ledger=Ledger())
        self.members: list[roster.Member] = []
        self.kinds_seen: set[str] = set()

    @property
    def shares(self) -> Shares:
        return self._facilities.conductor.shares

    def call_roll(self) -> None:
        members = self._everyone()
        self.kinds_seen = self.kinds_seen | {member.device.kind for member in members}
        self.members = members

    def recipe(
        self,
        members: Sequence[roster.Member],
        options: Options,
        host_bytes: int,
        paths: Paths | None,
    ) -> Recipe:
        team, absent = roster.team(members, options.device, None)
        devices = roster.devices_of(team, options.memory_limit)
        return Recipe(devices, absent, host_bytes, paths)

    def start(
        self,
        members: Sequence[roster.Member],
        arguments: Sequence[Any],
        outs: Sequence[Any] | None,
        options: Options,
        terms: Terms,
    ) -> Job:
        """With `outs`, the job is a graph. It makes no call to the scheduler."""
        self._check_open()
        submission = Submission(
            self._facilities, lambda device: roster.team(members, device, None), options, terms
        )
        return submission.start(arguments, outs)
