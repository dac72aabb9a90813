"""Data that is read in order, with one stream for each replica. See docs/data.md."""
