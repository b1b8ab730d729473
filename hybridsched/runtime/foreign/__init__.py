"""Other libraries' arrays, networks and paths. None of those libraries is imported here first."""
