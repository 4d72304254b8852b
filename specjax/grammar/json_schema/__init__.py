"""JSON schemas as regexes."""
