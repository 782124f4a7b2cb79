"""What is peculiar to one runtime or lowering."""
