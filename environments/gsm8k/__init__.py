"""Grade-school word problems, whose answer is one number."""
