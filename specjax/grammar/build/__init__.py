"""From expressions to an automaton over tokens: `nfa.py`, then `machine.py`, then `lift.py`."""
