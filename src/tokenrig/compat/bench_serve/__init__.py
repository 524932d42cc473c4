"""Acting as `vllm bench serve`, or as its relative, the benchmark_serving script of TensorRT-LLM."""
