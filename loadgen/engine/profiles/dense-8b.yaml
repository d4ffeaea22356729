version: 1
name: dense-8b
about: Qwen3-8B in bf16 on one H100 80GB, measured on vLLM 0.26
block_size: 16
blocks: 25498
max_length: 131072
token_budget: 8192
max_sequences: 1024
timing:
  step: 6.75e-3
  token: 22.4e-6
  pair: 0.99e-9
  sequence: 1.0e-5
  context: 4.9e-8
  floor: 0.0
  intake: 6.0e-3
  intake_token: 1.0e-6
  host_token: 4.2e-6
  disk_token: 4.9e-5
ttft_target_secs: 2.5
tpot_target_secs: 0.05
