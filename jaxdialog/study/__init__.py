"""Many runs at once: sweeps that make them, and reports and tests that read what they keep. No JAX."""
