"""The simulated engine. It shares no decoding code with the client that it tests."""
