"""All that knows another library. The core imports none of it."""
