"""The `lattice` command."""
