"""Paired devices: who is a member, how one joins, and how members find each other."""
