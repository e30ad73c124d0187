"""Runs training on Cloud TPU slices and Compute Engine instances. It needs only Python and gcloud."""
