"""The claim loop: decide, claim, decide again after a lost race, and record it all in the trace."""
