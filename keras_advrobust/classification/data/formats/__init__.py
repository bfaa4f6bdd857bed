"""One reader for each index layout and volume format."""
