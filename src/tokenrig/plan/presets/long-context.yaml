# Long documents, each read once: prefill dominates, and no cache can help. It needs a context of 64k tokens.
workload:
  input_tokens: uniform:16000,60000
  output_tokens: {distribution: normal, mean: 400, std: 100, min: 64, max: 1024}
