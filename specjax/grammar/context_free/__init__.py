"""Context-free grammars, in the notation of Lark or in GBNF."""
