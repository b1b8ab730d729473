# How Cluster and `hybridsched worker` start one worker for each GPU. See docs/cluster.md.
format_version: 1
cores_per_worker: 1  # kept from the CPU workers, to launch kernels
tasks_at_once: 2     # the next task's inputs travel while this one computes
memory_share: 0.9    # of the GPU's free memory
staging_threads: 8   # for each direction; they fill and empty pinned buffers, and sleep otherwise
pin_to_node: true    # with several NUMA nodes, a worker keeps to the cores of its GPU's
environment: {}
