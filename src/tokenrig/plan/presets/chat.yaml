# An assistant: one system prompt for everyone, and a few turns that each carry the replies so far.
workload:
  prefix_tokens: 512
  input_tokens: {distribution: lognormal, mean: 100, std: 120, min: 8, max: 1024}
  output_tokens: {distribution: lognormal, mean: 250, std: 180, min: 16, max: 1024}
  turns: {distribution: lognormal, mean: 3, std: 2, max: 10}
  # Shorter than a person takes, so that a short stage reaches the later turns.
  think_time: {distribution: lognormal, mean: 2s, std: 1s, max: 10s}
