"""What several families of ops have in common."""
