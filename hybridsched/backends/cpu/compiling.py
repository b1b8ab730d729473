"""Compiles generated kernels only once the time that they would have saved pays for that."""

from hybridsched.backends import native

# Measured: loading LLVM, and rendering and compiling one product's loops.
_LOADING_S, PRODUCT_S = 0.04, 0.015


class Savings:
    """What all the work that one kernel could serve has lost without it."""

    def __init__(self, price_s: float) -> None:
        self._price_s, self._missed_s = price_s, 0.0

    def miss(self, seconds: float) -> None:
        self._missed_s += seconds

    def repay(self, saving_s: float) -> bool:
        """Whether to use the kernel for work that it shortens by so much; once true, always."""
        if self._price_s:
            loading_s = 0.0 if native.is_loaded() else _LOADING_S
            if self._missed_s + saving_s < self._price_s + loading_s:
                return False
            self._price_s = 0.0
        return True
