"""`Program`: operations, signature, source lines, structural key and lowering."""
