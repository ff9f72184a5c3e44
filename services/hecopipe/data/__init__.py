"""From a user's file to rounds of token rows."""
