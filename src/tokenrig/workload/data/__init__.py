"""Data files and traces as sources of conversations. `loading.open_data` is the way in."""
