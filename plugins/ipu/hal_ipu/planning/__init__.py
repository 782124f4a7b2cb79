"""Planning which module goes on which IPU, and finding what is wrong with a plan. No SDK is needed."""
