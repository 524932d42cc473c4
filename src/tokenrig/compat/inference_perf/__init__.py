"""Acting as inference-perf: its configs, its command line and its reports."""
