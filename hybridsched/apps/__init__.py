"""Workloads, built on the public interface."""
