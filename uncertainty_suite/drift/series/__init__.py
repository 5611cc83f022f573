"""Change points of time series, from an echo state network."""
