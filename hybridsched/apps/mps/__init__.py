"""Matrix product states: TEBD and DMRG on whichever device is faster."""
