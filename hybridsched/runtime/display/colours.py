"""A device's colour, the same on every page: cool for CPUs and warm for GPUs."""

import itertools

# From the palettes of Okabe and Ito and of Paul Tol, which suit colour-blind readers.
_PALETTES = {
    "cpu": ("#0072b2", "#009e73", "#56b4e9", "#332288", "#44aa99", "#117733"),
    "gpu": ("#e69f00", "#d55e00", "#cc79a7", "#882255", "#999933", "#661100"),
}
GREY = "#777777"
_MOST_DEVICES = 10_000


class Colours:
    def __init__(self) -> None:
        self._unused = {kind: itertools.cycle(colours) for kind, colours in _PALETTES.items()}
        self._given: dict[str, str] = {}

    def of(self, device: str, kind: str) -> str:
        if device == "server":
            return GREY
        if device not in self._given:
            if len(self._given) == _MOST_DEVICES:
                del self._given[next(iter(self._given))]
            self._given[device] = next(self._unused[kind])
        return self._given[device]
