"""What callers pass, as arrays that the wire can carry."""
