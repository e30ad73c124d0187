"""The HTTP API and the chat page. Needs the `serve` extra."""
