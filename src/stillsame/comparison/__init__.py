"""Tells rounding from change, and finds where a change is made. Knows no framework."""
