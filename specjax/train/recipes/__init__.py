"""How each kind of drafter is made, run on whole sequences, and saved."""
