"""Networks, dtypes and the programs that devices run. Metadata only."""
