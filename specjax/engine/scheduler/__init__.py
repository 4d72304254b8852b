"""Which requests run when, and who holds which pages."""
