"""From a problem to the program that runs it: candidates, the choice among them, and the caches."""
