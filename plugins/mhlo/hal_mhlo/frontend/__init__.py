"""From a captured graph to an optimized graph of primitives, by the rules, the expansions and the passes."""
