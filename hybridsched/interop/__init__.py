"""Other libraries' conventions and tensors. Those libraries are imported on demand."""
