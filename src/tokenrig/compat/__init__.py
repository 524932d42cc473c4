"""Other tools' flags, configs and reports. Translation only: there is one runner and one record."""
