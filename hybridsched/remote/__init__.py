"""The client of a service, over HTTP."""
