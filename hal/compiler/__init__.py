"""The pipeline: from a source and a call to a verified variant."""
