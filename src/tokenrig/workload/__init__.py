"""What to send and when. Seeded; no sockets and no clocks."""
