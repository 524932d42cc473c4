# Retrieval: shared instructions, then passages and a question that no other request has, and a short answer.
workload:
  prefix_tokens: 256
  input_tokens: {distribution: normal, mean: 3000, std: 800, min: 512, max: 6144}
  output_tokens: {distribution: lognormal, mean: 200, std: 100, min: 16, max: 768}
