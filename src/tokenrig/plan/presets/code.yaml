# Code completion: each request repeats one of 32 open files, adds the lines at the cursor, and wants a few tokens.
workload:
  prefix_groups: 32
  prefix_tokens: {distribution: lognormal, mean: 2000, std: 1200, min: 256, max: 6144}
  input_tokens: {distribution: lognormal, mean: 200, std: 150, min: 16, max: 1024}
  output_tokens: {distribution: lognormal, mean: 30, std: 30, min: 2, max: 256}
  # The user types on, and the editor drops the request.
  cancel_share: 0.1
  cancel_after: 300ms
