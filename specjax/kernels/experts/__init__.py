"""A mixture of experts: routing, grouping tokens by expert, and the matmuls."""
