"""The keywords that every optimizer takes, and how they are read."""
