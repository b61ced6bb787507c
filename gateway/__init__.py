"""A reverse proxy that stops AI agents from burning money."""
