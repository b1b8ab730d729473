# The devices of h100.yaml. The network's rate is an assumption: Dask's TCP reaches 1.7 GB/s.
format_version: 1
name: hosts of 8 H100s
mode: cluster
hosts: 16
cores: 64
memory: 1 TiB
gpus: 8
cpu:
  float64_per_core: 26 GFLOP/s
  memory_bandwidth: 200 GB/s
gpu:
  memory: 79 GiB
  float64: 62 TFLOP/s
  float32: 52 TFLOP/s
  memory_bandwidth: 2900 GB/s
  pcie: 42 GB/s
network: 25 GB/s
gpu_to_gpu: 42 GB/s
scheduler_time: 2 ms
price_per_hour: 10 # for each host, and a placeholder: write your own
