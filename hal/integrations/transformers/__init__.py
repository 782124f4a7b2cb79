"""All that hal knows of the transformers library, which is imported only where it is used."""
