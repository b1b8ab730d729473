"""Runs a graph of tasks, routed as it goes, on threads or on a cluster."""
