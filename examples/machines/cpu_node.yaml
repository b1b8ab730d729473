# Four times the 16 Xeon cores of our benchmark machine. The memory's bandwidth is an estimate.
format_version: 1
name: CPU node
cores: 64
memory: 256 GiB
cpu:
  float64_per_core: 26 GFLOP/s
  memory_bandwidth: 200 GB/s
price_per_hour: 1 # a placeholder: write your own
