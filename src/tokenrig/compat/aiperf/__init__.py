"""Acting as `aiperf profile`."""
