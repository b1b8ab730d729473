"""The image's health check: exits with 0 if the service in this container answers on /health."""

import contextlib
import http.client
import os
import ssl
import sys

TIMEOUT_S = 5


def main() -> None:
    host = os.environ.get("DASK_HYBRIDSCHED__SERVICE__HOST", "127.0.0.1")
    port = int(os.environ.get("DASK_HYBRIDSCHED__SERVICE__HTTP_PORT", "8787"))
    place = "127.0.0.1" if host == "0.0.0.0" else host, port
    # No secret is sent, and an operator's own certificate would not have this address.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for connection in (
        http.client.HTTPSConnection(*place, timeout=TIMEOUT_S, context=context),
        http.client.HTTPConnection(*place, timeout=TIMEOUT_S),
    ):
        with contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/health")
            answer = connection.getresponse()
            print(answer.read().decode())
            sys.exit(0 if answer.status == 200 else 1)
    sys.exit(f"nothing answers on port {port} of {place[0]}")


if __name__ == "__main__":
    main()
