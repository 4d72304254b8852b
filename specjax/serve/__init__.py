"""An OpenAI-compatible HTTP server around an `LLM`. Start with `server.serve`; see docs/guide/server.md."""
