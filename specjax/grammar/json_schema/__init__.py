"""JSON schemas as expressions, all of whose texts are valid."""
