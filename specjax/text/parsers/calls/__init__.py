"""How model families write tool calls: a file for each syntax, which both reads it and gives its grammar."""
