"""What an op is made of: its definition, its signature, and the checks that bodies share."""
