# Rates measured on our benchmark machine, except for the bandwidth of the host's memory.
format_version: 1
name: one H100
cores: 16
memory: 128 GiB
gpus: 1
cpu:
  float64_per_core: 26 GFLOP/s
  memory_bandwidth: 100 GB/s
gpu:
  memory: 79 GiB
  float64: 62 TFLOP/s
  float32: 52 TFLOP/s
  memory_bandwidth: 2900 GB/s
  pcie: 42 GB/s
price_per_hour: 1 # a placeholder: write your own
