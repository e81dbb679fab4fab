"""The HTTP surface: inference routes, admin routes, errors and keys."""
