"""Regular languages over characters: regexes in two dialects, and what can be done with their automata."""
