format_version: 1
name: two hosts
mode: cluster
hosts: 2
cores: 18
memory: 512 GiB
gpus: 2
cpu:
  model: Xeon
  float64_per_core: 25 GFLOP/s
  float32_per_core: 40 GFLOP/s
  memory_bandwidth: 100 GB/s
gpu:
  calibration: calibration_v1.json
  memory: 80 GB
network: 25 GB/s
gpu_to_gpu: 300 GB/s
scheduler_time: 2 ms
price_per_hour: 7.5
