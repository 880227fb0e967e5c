"""Time and memory of the test step as a batch grows, and whether the way of scoring changes the result."""
