"""What a program costs: FLOPs, bytes moved, memory and measured time."""
