"""Shards, replicas and the collectives between them."""
