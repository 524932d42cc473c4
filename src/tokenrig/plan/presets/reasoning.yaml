# Short problems with long, uneven answers: decoding and KV-cache room dominate. It needs a context of 16k tokens.
workload:
  input_tokens: {distribution: lognormal, mean: 300, std: 200, min: 32, max: 2048}
  output_tokens: {distribution: lognormal, mean: 4000, std: 3000, min: 256, max: 14000}
