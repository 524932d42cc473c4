"""TensorRT-LLM's proxy configs and perf-sanity files, as plans and suites."""
