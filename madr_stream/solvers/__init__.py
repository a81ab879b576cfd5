"""The solvers. They ask for passes by yielding jobs, and see chunks, never files."""
