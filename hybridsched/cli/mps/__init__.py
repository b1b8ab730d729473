"""The commands `tebd` and `dmrg`. Only `commands` is imported before one of them runs."""
