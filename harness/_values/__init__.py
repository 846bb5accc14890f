"""Plain values: events, errors, settings, policies and limits."""
