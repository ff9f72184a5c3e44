"""Plain data that clients and services share: options, plans and statuses."""
