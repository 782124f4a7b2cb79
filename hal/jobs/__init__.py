"""Each feature, whole: the jobs that it compiles, and the code that calls them."""
