"""Flax models. They see arrays, never text or tokenizers; docs/architecture.md gives their contract."""
