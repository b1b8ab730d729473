"""Lends devices to procedures, and measures their factorisations and solves."""
