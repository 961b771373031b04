# An EAGLE-3 head for DeepSeek-V3, which vLLM runs on another machine of eight H200s. The trainer has eight GPUs of
# 80 GB, and loads only the target's embedding, final norm and output layer.
# Never run on a GPU. `--dry-run --hardware h200 --gpus 8` prints the server's command.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml -m draftsmith train deepseek-v3-served-8gpu \
#       --endpoint http://SERVER:8000 --set teacher.shared_dir=FOLDER --data LOGS
target: deepseek-ai/DeepSeek-V3
engine: vllm
teacher:
  endpoints: [http://localhost:8000]
data:
  rows: 100000
  feature_dtype: float8
train:
  epochs: 3
  checkpoint_minutes: 15
