"""The page pool, its allocator, masks, and attention over it."""
