"""From a rule and its options to a program."""
