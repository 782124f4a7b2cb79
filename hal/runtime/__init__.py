"""A compiled model's table of variants, its call path, and the state that its calls carry."""
