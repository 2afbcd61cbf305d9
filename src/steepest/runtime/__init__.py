"""The plan, and the list of actions that is its step."""
