# Eight GPUs of one machine, each with the whole drafter. Precision is the recipe's train.precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
