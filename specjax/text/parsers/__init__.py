"""Finding reasoning and tool calls in a reply."""
