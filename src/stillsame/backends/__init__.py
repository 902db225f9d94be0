"""Back ends run and record models. `registry` picks one, and imports it only then."""
