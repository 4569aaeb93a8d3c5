"""A curve and its data as arrays, the descent on them, and the search for a start."""
