"""Request bodies as bytes: their encodings, their top-level fields, and the few edits that we make."""
