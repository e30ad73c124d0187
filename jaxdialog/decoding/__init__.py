"""One jitted loop that runs every decoder on any model that keeps the contract."""
