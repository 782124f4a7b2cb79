"""The call path of a model that trains, and what its steps keep on the device."""
