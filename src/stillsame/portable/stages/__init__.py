"""Runs the stages around a network, in whichever process holds it, and answers with plain data."""
