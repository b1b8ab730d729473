"""The `hybridsched` command."""

import io
import signal
import sys

from hybridsched.errors import HybridschedError, InputError
from hybridsched.importing import importing


def main() -> None:
    """Bad input exits with 2, any other failure of ours with 1; each with one line."""
    with importing():
        from hybridsched.cli.commands import app
        from hybridsched.runtime.report import printable

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="hybridsched")
    except HybridschedError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ValueError as error:
        # Dask reads its files, and so the service's settings, wherever it is first imported.
        if not str(error).startswith("A dask config file"):
            raise
        print(f"error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        sys.exit(2)
