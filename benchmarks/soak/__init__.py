"""Sandboxes come and go under floods, reloads and random kills. Nothing may leak, or grow."""
