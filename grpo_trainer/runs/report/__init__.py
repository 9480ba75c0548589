"""DataIndices runs as one HTML file."""
