"""`Program`, the one frozen form of a graph, and what builds, checks, prints and traces it."""
