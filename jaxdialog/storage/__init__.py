"""What is kept on disk: run folders, checkpoints, logs, and Hugging Face folders. docs/run-folder.md has the format."""
