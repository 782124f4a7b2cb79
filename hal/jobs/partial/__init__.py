"""Models with graph breaks: their Python code runs under Dynamo, and hal compiles each graph between the breaks.

- `router` sends each call to the full graph or, if hal refuses that, to `program`.
- `program` runs the caller's model, and has each new signature and branch verified.
- `parts` runs Dynamo. A *part* is one of Dynamo's graphs, which `runner` and `views` turn into a compiled model.
- `verifying` compares a call with eager and reports what ran where. It works on `copies` of the model.
"""
