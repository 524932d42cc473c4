"""Measuring the link that carries KV caches: two ends, each a NIXL process, driven by one coordinator."""
