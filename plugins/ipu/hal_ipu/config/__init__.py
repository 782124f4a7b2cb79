"""The options, and Graphcore's ipu_config.json."""
