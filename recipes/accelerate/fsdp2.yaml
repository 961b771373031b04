# Eight GPUs of one machine, with the drafter and its optimiser sharded. Draftsmith chooses what to wrap.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false
