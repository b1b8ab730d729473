format_version: 1
inputs:
  - [i, j]
  - [j, k]
  - [k]
output: [i]
tensors:
  - a.npy
  - version1.npz:t1
  - data.h5:/group/c
