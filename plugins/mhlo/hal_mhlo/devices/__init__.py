"""The devices that are here, the targets that are not, and the `Machine` that describes either."""
