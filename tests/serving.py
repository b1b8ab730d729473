"""Real services for tests."""

import contextlib
import functools
import json

import urllib3

import hybridsched as hs
from benchmarks.served import Served, clique


class Service(Served):
    def http(self, method, path, body=None, user=None, headers=(), **options):
        """One request, with no client of ours. The answer has its JSON as `said`."""
        token = {"Authorization": f"Bearer {self.tokens[user]}"} if user else {}
        with urllib3.PoolManager(ca_certs=self.ca, retries=False, timeout=60) as pool:
            answer = pool.request(
                method, self.url + path, body=body, headers=token | dict(headers), **options
            )
        if answer.headers.get("Content-Type", "").startswith("application/json"):
            answer.said = json.loads(answer.data or "null")
        return answer


@contextlib.contextmanager
def serving(folder, *flags, tokens=False, **settings):
    """With `tokens`, the users are alice, bob, and the administrator root."""
    service = Service(folder, *flags, settings=settings)
    if tokens:
        service.secure("--user", "alice", "--user", "bob", "--admin", "root")
    with service:
        yield service
    assert "Traceback" not in service.errors.read_text(), service.errors.read_text()


def long_work(seconds, seed=0, device="cpu"):
    """The arguments of a contraction that takes the device about so long, and its value."""
    return clique(4, round((seconds * _multiply_adds_per_s(device)) ** 0.25), seed)


@functools.cache
def _multiply_adds_per_s(device):
    side = 2000 if device == "cpu" else 16_000
    return side**3 / hs.plan("ab,bc->ac", *[(side, side)] * 2, device=device).predicted_s
