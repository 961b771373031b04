# Two machines of eight GPUs. On each, add --machine_rank 0 or 1 and --main_process_ip with the first one's address.
# Both must see the same --out and data.cache_dir.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
mixed_precision: "no"
