"""Graphs of many contractions, with sums, factors and conjugation."""
