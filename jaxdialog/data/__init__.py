"""From users' files to batches: readers, tokenizers, the token store, layouts and packing."""
