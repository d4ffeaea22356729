version: 1
name: hybrid-27b
about: Qwen3.6-27B in FP8 on one H100 80GB, measured on vLLM 0.26
block_size: 784
blocks: 881
state_blocks: 3
states: chunk_ends
max_length: 262144
token_budget: 8192
max_sequences: 1024
timing:
  step: 12.8e-3
  token: 63.5e-6
  pair: 0.657e-9
  sequence: 1.25e-4
  context: 2.3e-8
  floor: 0.09
  intake: 6.0e-3
  intake_token: 1.0e-6
  host_token: 1.6e-6
  disk_token: 2.2e-5
ttft_target_secs: 5.0
tpot_target_secs: 0.1
