"""A simulated inference server. It shares no code with the client that it tests."""
