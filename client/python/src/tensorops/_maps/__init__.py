"""The calls and streams of one map."""
