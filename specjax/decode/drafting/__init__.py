"""What a drafter is, and the parts that drafters are built from."""
