"""How much memory a learner rank and an engine take, by formula. It needs only the standard library."""
